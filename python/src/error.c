/* Turns rlx's results into the exceptions of rlx/_errors.py. */
#include "core.h"

void rlx_py_failure_keep(rlx_py_failure *failure, rlxResult_t result)
{
    *failure = (rlx_py_failure){.details.size = sizeof failure->details};
    if (result == rlxSuccess)
        return;
    failure->message = strdup(rlxGetLastError(NULL));
    rlxGetLastErrorDetails(NULL, &failure->details);
    failure->details.result = result;
}

static PyObject *error_type(rlx_py_comm *comm)
{
    if (comm)
        return PyObject_GetAttrString((PyObject *)comm, "_error_type");
    PyObject *module = PyImport_ImportModule("rlx._errors");
    PyObject *type = module ? PyObject_GetAttrString(module, "Error") : NULL;
    Py_XDECREF(module);
    return type;
}

PyObject *rlx_py_failure_take(rlx_py_comm *comm, rlx_py_failure *failure)
{
    const rlxErrorDetails_t *details = &failure->details;
    const char *text = failure->message ? failure->message : rlxGetErrorString(details->result);
    PyObject *type = error_type(comm), *made = NULL;
    if (type)
        made = PyObject_CallFunction(
            type, "NiNi", PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace"),
            details->result,
            details->rank < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(details->rank), details->kind);
    PyObject *described =
        made && details->quantity
            ? PyObject_CallMethod(made, "_describe", "LKK", (long long)details->quantity,
                                  (unsigned long long)details->expected,
                                  (unsigned long long)details->actual)
            : Py_NewRef(Py_None);
    if (!described)
        Py_CLEAR(made);
    Py_XDECREF(described);
    Py_XDECREF(type);
    free(failure->message);
    failure->message = NULL;
    return made;
}

PyObject *rlx_py_throw(rlx_py_comm *comm, PyObject *exception)
{
    rlxResult_t state = rlxSuccess;
    if (comm && comm->handle && rlxCommGetAsyncError(comm->handle, &state) == rlxSuccess)
        comm->has_raised |= state != rlxSuccess;
    if (exception)
        PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
    Py_XDECREF(exception);
    return NULL;
}

bool rlx_py_check(rlx_py_comm *comm, rlxResult_t result)
{
    rlx_py_failure failure;
    if (result == rlxSuccess)
        return true;
    rlx_py_failure_keep(&failure, result);
    return rlx_py_throw(comm, rlx_py_failure_take(comm, &failure));
}

PyObject *rlx_py_none(rlx_py_comm *comm, rlxResult_t result)
{
    return rlx_py_check(comm, result) ? Py_NewRef(Py_None) : NULL;
}
