/* Mailbox: the tagged and active messages of <rlx/rma.h>, as bytes.
 *
 * A handler takes the GIL on one of rlx's threads, or inside a call, while rlx holds a lock. So no
 * call that may take that lock is ever made with the GIL. */
#include "array.h"

#include <pthread.h>
#include <rlx/rma.h>

/* rlx does not tell a handler its own number, so an active message starts with that. */
typedef struct {
    int handler;
    char data[];
} active_message;

typedef struct {
    PyObject ob_base;
    rlx_py_comm *comm;
    PyObject *handlers; /* a tuple */
    int nhandlers;
    rlxMailbox_t number;
    bool is_open;
    pthread_mutex_t receiving; /* held without the GIL from a probe to its receive */
} mailbox;

static PyTypeObject *mailbox_type;

static bool check_open(mailbox *self)
{
    return rlx_py_check_open(self->comm) &&
           (self->is_open || PyErr_Format(PyExc_ValueError, "the mailbox has been closed"));
}

/* Returns NULL with an exception, or a message to free. */
static active_message *pack(const mailbox *self, PyObject *handler, PyObject *data, size_t *bytes)
{
    rlx_py_array array = {0};
    active_message *message = NULL;
    int number = 0;
    const bool valid =
        (self->nhandlers || PyErr_Format(PyExc_ValueError, "there are no handlers")) &&
        rlx_py_int(handler, "handler", 0, self->nhandlers - 1, &number) &&
        rlx_py_array_get(data, "data", false, RLX_STREAM_HOST, &array);
    const size_t size = rlx_py_array_bytes(&array),
                 most = RLX_MAX_LONG_ACTIVE_BYTES - sizeof *message;
    *bytes = sizeof *message + size;
    if (valid && size > most)
        PyErr_Format(PyExc_ValueError, "data has %zu bytes, but takes at most %zu", size, most);
    else if (valid && !(message = malloc(*bytes)))
        PyErr_NoMemory();
    if (message)
        message->handler = number;
    if (message && size)
        memcpy(message->data, array.data, size);
    rlx_py_array_release(&array);
    return message;
}

static bool reply(const mailbox *self, const rlxActiveMessage_t *message, PyObject *answer)
{
    size_t bytes;
    if (!PyTuple_Check(answer) || PyTuple_Size(answer) != 2)
        return rlx_py_wrong_type(answer, "a handler's result", "None or (handler, data)");
    active_message *packed =
        pack(self, PyTuple_GetItem(answer, 0), PyTuple_GetItem(answer, 1), &bytes);
    if (!packed)
        return false;
    PyThreadState *saved = PyEval_SaveThread();
    const rlxResult_t result = rlxActiveReply(message, packed->handler, packed, bytes);
    PyEval_RestoreThread(saved);
    free(packed);
    return rlx_py_check(self->comm, result);
}

static void on_message(const rlxActiveMessage_t *message)
{
    const mailbox *self = message->user;
    const active_message *packed = message->data;
    const PyGILState_STATE state = PyGILState_Ensure();
    PyObject *handler = PyTuple_GetItem(self->handlers, packed->handler);
    const Py_ssize_t bytes = (Py_ssize_t)(message->bytes - sizeof packed->handler);
    PyObject *answer =
        handler
            ? PyObject_CallFunction(handler, "Ni", PyBytes_FromStringAndSize(packed->data, bytes),
                                    message->sender)
            : NULL;
    if (!answer || (answer != Py_None && !reply(self, message, answer))) {
        const bool was_ctrl_c = PyErr_ExceptionMatches(PyExc_KeyboardInterrupt);
        PyErr_WriteUnraisable(handler);
        if (was_ctrl_c)
            PyErr_SetInterrupt();
    }
    Py_XDECREF(answer);
    PyGILState_Release(state);
}

static PyObject *send_active(mailbox *self, RLX_PY_PARAMETERS)
{
    RLX_PY_PARSE("send_active", 3, 3, "handler", "data", "peer");
    size_t bytes;
    int peer = RLX_ALL_RANKS;
    rlxResult_t result = rlxSuccess;
    active_message *packed = pack(self, given[0], given[1], &bytes);
    const bool valid = packed &&
                       (given[2] == Py_None || rlx_py_rank(self->comm, given[2], "peer", &peer)) &&
                       check_open(self);
    if (valid)
        RLX_PY_RELEASED(self->comm, result,
                        rlxActiveSend(packed->handler, packed, bytes, peer, self->number, handle));
    free(packed);
    return valid ? rlx_py_none(self->comm, result) : NULL;
}

static PyObject *send_method(mailbox *self, RLX_PY_PARAMETERS)
{
    RLX_PY_PARSE("send", 2, 3, "data", "peer", "tag");
    rlx_py_array array = {0};
    int peer = 0, tag = 0;
    rlxResult_t result;
    bool sent = rlx_py_array_get(given[0], "data", false, RLX_STREAM_HOST, &array) &&
                rlx_py_rank(self->comm, given[1], "peer", &peer) &&
                rlx_py_int(given[2], "tag", 0, INT_MAX, &tag) && check_open(self);
    if (sent) {
        RLX_PY_RELEASED(self->comm, result,
                        rlxMessageSend(array.data, rlx_py_array_bytes(&array), peer, tag,
                                       self->number, handle));
        sent = rlx_py_check(self->comm, result);
    }
    rlx_py_array_release(&array);
    return sent ? Py_NewRef(Py_None) : NULL;
}

typedef struct {
    int peer, tag;
    double deadline;
    rlxMessageInfo_t found;
} search;

static bool read_search(mailbox *self, PyObject *const *given, double seconds, search *s)
{
    *s = (search){RLX_ANY_RANK, RLX_ANY_TAG, 0, {.size = sizeof s->found}};
    if (rlx_py_is_given(given[2]) && (seconds = PyFloat_AsDouble(given[2])) == -1 &&
        PyErr_Occurred())
        return false;
    s->deadline = rlx_py_now() + seconds;
    return (!rlx_py_is_given(given[0]) || rlx_py_rank(self->comm, given[0], "peer", &s->peer)) &&
           (!rlx_py_is_given(given[1]) || rlx_py_int(given[1], "tag", 0, INT_MAX, &s->tag));
}

/* Returns 1 once there is a message, 0 at the deadline, and -1 with an exception. */
static int find(mailbox *self, search *s)
{
    rlxResult_t result = rlxInProgress;
    for (double left = 1; result == rlxInProgress && left > RLX_PY_SLICE;) {
        if (PyErr_CheckSignals() < 0 || !check_open(self))
            return -1;
        left = fmax(0, s->deadline - rlx_py_now());
        RLX_PY_RELEASED(self->comm, result,
                        rlxMessageWait(s->peer, s->tag, fmin(left, RLX_PY_SLICE), &s->found,
                                       self->number, handle));
    }
    return result == rlxInProgress ? 0 : rlx_py_check(self->comm, result) ? 1 : -1;
}

static PyObject *probe(mailbox *self, RLX_PY_PARAMETERS)
{
    RLX_PY_PARSE("probe", 0, 2, "peer", "tag");
    search s;
    const int found = read_search(self, given, 0, &s) ? find(self, &s) : -1;
    if (found <= 0)
        return found ? NULL : Py_NewRef(Py_None);
    return Py_BuildValue("nii", (Py_ssize_t)s.found.bytes, s.found.sender, s.found.tag);
}

/* Returns rlxInProgress if another thread has taken the message. */
static rlxResult_t take(mailbox *self, rlxMessageInfo_t found, char *data, rlxComm_t handle)
{
    const size_t bytes = found.bytes;
    pthread_mutex_lock(&self->receiving);
    rlxResult_t result = rlxMessageProbe(found.sender, found.tag, &found, self->number, handle);
    if (result == rlxSuccess)
        result = found.bytes != bytes ? rlxInProgress
                                      : rlxMessageRecv(data, bytes, found.sender, found.tag, NULL,
                                                       self->number, handle);
    pthread_mutex_unlock(&self->receiving);
    return result;
}

static PyObject *recv_method(mailbox *self, RLX_PY_PARAMETERS)
{
    RLX_PY_PARSE("recv", 0, 2, "peer", "tag", "timeout");
    search s;
    PyObject *data = NULL;
    rlxResult_t result = rlxInProgress;
    if (!read_search(self, given, INFINITY, &s))
        return NULL;
    while (result == rlxInProgress) {
        Py_CLEAR(data);
        const int found = find(self, &s);
        if (found == 0)
            return PyErr_Format(PyExc_TimeoutError, "no message has come within %S s", given[2]);
        if (found < 0 || !(data = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)s.found.bytes)))
            return NULL;
        char *bytes = PyBytes_AsString(data);
        RLX_PY_RELEASED(self->comm, result, take(self, s.found, bytes, handle));
    }
    if (!rlx_py_check(self->comm, result))
        Py_CLEAR(data);
    return data ? Py_BuildValue("Nii", data, s.found.sender, s.found.tag) : NULL;
}

static rlxResult_t call_destroy(rlxComm_t handle, void *argument)
{
    return rlxMailboxDestroy(((mailbox *)argument)->number, handle);
}

static PyObject *close_method(mailbox *self, PyObject *unused)
{
    (void)unused;
    if (!self->is_open || !self->comm->handle)
        return Py_NewRef(Py_None);
    if (!rlx_py_run_interruptible(self->comm, call_destroy, self, NULL))
        return NULL;
    self->is_open = false;
    rlx_py_drop_dependent(self->comm, (PyObject *)self);
    return Py_NewRef(Py_None);
}

static void dealloc(mailbox *self)
{
    Py_XDECREF(self->handlers);
    Py_DECREF((PyObject *)self->comm);
    rlx_py_free(self);
}

static rlxResult_t call_create(rlxComm_t handle, void *argument)
{
    mailbox *self = argument;
    rlxHandler_t *handlers = calloc((size_t)self->nhandlers + 1, sizeof *handlers);
    for (int i = 0; handlers && i < self->nhandlers; i++)
        handlers[i] = on_message;
    const rlxResult_t result =
        rlxMailboxCreate(&self->number, handlers, self->nhandlers, self, handle);
    free(handlers);
    return result;
}

static PyObject *create(rlx_py_comm *comm, RLX_PY_PARAMETERS)
{
    RLX_PY_PARSE("mailbox", 0, 1, "handlers");
    mailbox *self = (mailbox *)PyType_GenericAlloc(mailbox_type, 0);
    if (!self)
        return NULL;
    self->comm = (rlx_py_comm *)Py_NewRef((PyObject *)comm);
    pthread_mutex_init(&self->receiving, NULL);
    self->handlers = given[0] ? PySequence_Tuple(given[0]) : PyTuple_New(0);
    bool valid = self->handlers;
    for (; valid && self->nhandlers < PyTuple_Size(self->handlers); self->nhandlers++) {
        PyObject *handler = PyTuple_GetItem(self->handlers, self->nhandlers);
        valid = PyCallable_Check(handler) || rlx_py_wrong_type(handler, "a handler", "a function");
    }
    if (!valid || !rlx_py_check_open(comm) || !rlx_py_add_dependent(comm, (PyObject *)self) ||
        !(self->is_open = rlx_py_run_interruptible(comm, call_create, self, NULL)))
        Py_CLEAR(self);
    return (PyObject *)self;
}

bool rlx_py_mailbox_init(PyObject *module)
{
    static PyMethodDef comm_methods[] = {
        RLX_PY_METHOD("mailbox", create,
                      "mailbox($self, handlers=())\n--\n\n"
                      "Make a space of tags. All ranks call this, and it waits for them.\n\n"
                      "A handler gets an active message's bytes and sender, perhaps on another\n"
                      "thread. It returns None, or (handler, data) for a reply."),
        {0}};
    static PyMethodDef methods[] = {
        RLX_PY_METHOD("send", send_method,
                      "send($self, data, peer, tag=0)\n--\n\nSend a copy of the bytes of `data`."),
        RLX_PY_METHOD(
            "recv", recv_method,
            "recv($self, peer=None, tag=None, *, timeout=None)\n--\n\n"
            "Wait for the first message that matches, where None matches any, and return\n"
            "(data, sender, tag). After `timeout` seconds it raises TimeoutError."),
        RLX_PY_METHOD("probe", probe,
                      "probe($self, peer=None, tag=None)\n--\n\n"
                      "(length, sender, tag) of the message that recv() would take, or None."),
        RLX_PY_METHOD("send_active", send_active,
                      "send_active($self, handler, data, peer)\n--\n\n"
                      "Have `peer`, or with None every rank, run its handler of that number.\n\n"
                      "The communicator's flush() waits for the handlers and their replies."),
        {"close", (PyCFunction)close_method, METH_NOARGS,
         "close($self)\n--\n\n"
         "All ranks call this. It waits for active messages, and drops unreceived tagged ones."},
        {0}};
    static PyType_Slot slots[] = {
        {Py_tp_doc, "Messages of any length, from Communicator.mailbox()."},
        {Py_tp_methods, methods},
        {Py_tp_dealloc, dealloc},
        {0}};
    static PyType_Spec spec = {"rlx.Mailbox", sizeof(mailbox), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    mailbox_type = rlx_py_add_type(module, &spec);
    return mailbox_type && rlx_py_add_methods(rlx_py_comm_type, comm_methods);
}
