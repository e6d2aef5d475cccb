/* The queries of <rlx/info.h>. Each returns plain tuples, which rlx/_info.py gives names to. */
#include "array.h"

#include <rlx/info.h>
#include <rlx/rma.h>

/* The first call may load a driver or read the machine's topology. */
#define CHECK_RELEASED(call)                                                                       \
    do {                                                                                           \
        PyThreadState *const saved = PyEval_SaveThread();                                          \
        const rlxResult_t result = (call);                                                         \
        PyEval_RestoreThread(saved);                                                               \
        if (!rlx_py_check(NULL, result))                                                           \
            return NULL;                                                                           \
    } while (0)

#define FUNCTION(name)                                                                             \
    static PyObject *name(PyObject *module __attribute__((unused)),                                \
                          PyObject *args __attribute__((unused)))

FUNCTION(version)
{
    int code = 0;
    rlxGetVersion(&code);
    return PyUnicode_FromFormat("%d.%d.%d", code / 10000, code / 100 % 100, code % 100);
}

FUNCTION(build_info) { return PyUnicode_FromString(rlxGetBuildInfo()); }

FUNCTION(ucx_version)
{
    const char *text = "";
    CHECK_RELEASED(rlxGetUcxVersion(&text));
    return Py_BuildValue("z", *text ? text : NULL);
}

FUNCTION(local_rank)
{
    int rank = 0;
    return rlx_py_check(NULL, rlxGetLocalRank(&rank)) ? PyLong_FromLong(rank) : NULL;
}

FUNCTION(device_count)
{
    int count = 0;
    CHECK_RELEASED(rlxGetDeviceCount(&count));
    return PyLong_FromLong(count);
}

FUNCTION(device_info)
{
    rlxDeviceInfo_t info = {.size = sizeof info};
    int device;
    if (!PyArg_ParseTuple(args, "i", &device))
        return NULL;
    CHECK_RELEASED(rlxGetDeviceInfo(device, &info));
    return Py_BuildValue(
        "sNn(ii)i", info.name, PyBytes_FromStringAndSize((char *)info.uuid, sizeof info.uuid),
        (Py_ssize_t)info.memoryBytes, info.computeMajor, info.computeMinor, info.multiprocessors);
}

FUNCTION(placement)
{
    rlxPlacement_t p = {.size = sizeof p};
    int device;
    if (!PyArg_ParseTuple(args, "i", &device))
        return NULL;
    CHECK_RELEASED(rlxGetPlacement(device, &p));
    return Py_BuildValue("siiss", p.source, p.position, p.numaNode, p.interfaceName, p.rdmaPort);
}

static PyObject *append(PyObject *list, PyObject *item)
{
    if (!item || PyList_Append(list, item) < 0)
        Py_CLEAR(list);
    Py_XDECREF(item);
    return list;
}

/* A setting with a bad value is described all the same. */
FUNCTION(settings)
{
    PyObject *list = PyList_New(0);
    int count = 0;
    rlxGetSettingCount(&count);
    for (int i = 0; list && i < count; i++) {
        rlxSettingInfo_t s = {.size = sizeof s};
        rlxGetSettingInfo(i, &s);
        PyObject *value = s.value ? PyUnicode_DecodeFSDefault(s.value) : Py_NewRef(Py_None);
        list =
            append(list, Py_BuildValue("sNsss", s.name, value, s.defaultValue, s.accepts, s.help));
    }
    return list;
}

FUNCTION(set_default)
{
    const char *name, *value;
    if (!PyArg_ParseTuple(args, "sz:set_default", &name, &value))
        return NULL;
    return rlx_py_none(NULL, rlxSetSettingDefault(name, value));
}

static bool read_collective(PyObject *argument, int *collective)
{
    rlx_py_choice names[32] = {{0}};
    for (int i = 0; i < 31 && (names[i].name = rlxGetCollectiveName((rlxCollective_t)i)); i++)
        names[i].value = i;
    return rlx_py_choose(argument, "collective", names, collective);
}

static PyObject *plan(rlx_py_comm *comm, PyObject *args)
{
    rlxPlan_t p = {.size = sizeof p};
    PyObject *name, *size;
    size_t bytes = 0;
    int collective = 0, on_gpu;
    rlxResult_t result;
    if (!PyArg_ParseTuple(args, "OOp", &name, &size, &on_gpu) ||
        !read_collective(name, &collective) || !rlx_py_size(size, "nbytes", &bytes) ||
        !rlx_py_check_open(comm))
        return NULL;
    RLX_PY_RELEASED(
        comm, result,
        rlxCommGetPlan(handle, collective, bytes, on_gpu ? rlxMemDevice : rlxMemHost, &p));
    PyObject *estimates = rlx_py_check(comm, result) ? PyList_New(0) : NULL;
    for (int i = 0; estimates && i < p.ncandidates; i++)
        if (p.microseconds[i] >= 0)
            estimates = append(estimates, Py_BuildValue("sd", rlxGetAlgorithmName(collective, i),
                                                        p.microseconds[i]));
    return estimates ? Py_BuildValue("ssN", p.algorithm, p.chosenBy, estimates) : NULL;
}

static PyObject *traffic(rlx_py_comm *comm, PyObject *args)
{
    rlxTraffic_t t = {.size = sizeof t};
    PyObject *rank;
    int peer = 0, on_gpu;
    rlxResult_t result;
    if (!PyArg_ParseTuple(args, "Op", &rank, &on_gpu) || !rlx_py_rank(comm, rank, "peer", &peer) ||
        !rlx_py_check_open(comm))
        return NULL;
    RLX_PY_RELEASED(comm, result,
                    rlxCommGetTraffic(handle, peer, on_gpu ? rlxMemDevice : rlxMemHost, &t));
    if (!rlx_py_check(comm, result))
        return NULL;
    return Py_BuildValue("sKKd", t.link, (unsigned long long)t.bytesSent,
                         (unsigned long long)t.bytesReceived, t.secondsWaited);
}

static PyObject *one_sided_bytes(rlx_py_comm *comm, PyObject *unused)
{
    uint64_t put = 0, got = 0;
    (void)unused;
    if (!rlx_py_check_open(comm) ||
        !rlx_py_check(comm, rlxCommGetRmaBytes(comm->handle, &put, &got)))
        return NULL;
    return Py_BuildValue("KK", (unsigned long long)put, (unsigned long long)got);
}

bool rlx_py_info_init(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"version", version, METH_NOARGS, "version()\n--\n\nThe library's, such as '0.2.0'."},
        {"ucx_version", ucx_version, METH_NOARGS,
         "ucx_version()\n--\n\nLoad UCX and give its version, or None without it."},
        {"local_rank", local_rank, METH_NOARGS,
         "local_rank()\n--\n\nThis process's rank on its node, by its launcher, or else 0."},
        {"set_default", set_default, METH_VARARGS,
         "set_default(name, value, /)\n--\n\n"
         "Replace the default of a setting such as 'RLX_DEBUG', or with None restore it."},
        {"build_info", build_info, METH_NOARGS, NULL},
        {"device_count", device_count, METH_NOARGS, NULL},
        {"device_info", device_info, METH_VARARGS, NULL},
        {"placement", placement, METH_VARARGS, NULL},
        {"settings", settings, METH_NOARGS, NULL},
        {0}};
    static PyMethodDef methods[] = {
        {"_plan", (PyCFunction)plan, METH_VARARGS, NULL},
        {"_traffic", (PyCFunction)traffic, METH_VARARGS, NULL},
        {"one_sided_bytes", (PyCFunction)one_sided_bytes, METH_NOARGS,
         "one_sided_bytes($self)\n--\n\nThe bytes that this rank has put, and those it has got."},
        {0}};
    return PyModule_AddFunctions(module, functions) == 0 &&
           rlx_py_add_methods(rlx_py_comm_type, methods);
}
