/* Reads the machine with hwloc, which is loaded at run time. Its inline functions would link it, so
 * none is used. */
#include "transport/machine/machine.h"

#include "base/log.h"

#include <dlfcn.h>
#include <hwloc.h>
#include <stdio.h>

#define LIBRARY "libhwloc.so.15" /* every 2.x */
#define NVIDIA 0x10de
#define DISPLAY_CLASS 3

/* clang-format off */
#define HWLOC_FUNCTIONS(X) \
    X(topology_set_xml) X(topology_set_synthetic) \
    X(topology_init) X(topology_set_components) X(topology_set_flags) \
    X(topology_set_all_types_filter) X(topology_set_type_filter) X(topology_load) \
    X(topology_is_thissystem) X(topology_destroy) X(get_obj_by_depth) X(bitmap_next)
/* clang-format on */

typedef struct {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): a member's name */
#define MEMBER(name) __typeof__(hwloc_##name) *name;
    HWLOC_FUNCTIONS(MEMBER)
} functions;

/* It is never unloaded: the program may be using it too, and its plugins call back into it. */
static bool load(functions *hw, rlx_machine *m)
{
    void *library = dlopen(LIBRARY, RTLD_LAZY);
    bool complete = library;
#define FIND(name) complete = complete && (hw->name = dlsym(library, "hwloc_" #name));
    HWLOC_FUNCTIONS(FIND)
    if (!complete)
        snprintf(m->source, sizeof m->source, "cannot load hwloc 2.1 or later (%.150s)", dlerror());
    return complete;
}

static void ask_for_little(const functions *hw, hwloc_topology_t topology, bool with_pci)
{
    /* These start GPU drivers, call X servers, move the thread from core to core, or repeat what
     * the kernel has said already. */
    static const char *const unwanted[] = {"gl",   "opencl",    "cuda", "nvml",
                                           "rsmi", "levelzero", "x86",  "pci"};
    static const hwloc_obj_type_t pci[] = {HWLOC_OBJ_BRIDGE, HWLOC_OBJ_PCI_DEVICE,
                                           HWLOC_OBJ_OS_DEVICE};

    for (size_t i = 0; i < RLX_COUNT_OF(unwanted); i++)
        hw->topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST,
                                    unwanted[i]);
    /* So that ranks in different cgroups number the parts alike. */
    hw->topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
    hw->topology_set_all_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_NONE);
    hw->topology_set_type_filter(topology, HWLOC_OBJ_GROUP, HWLOC_TYPE_FILTER_KEEP_STRUCTURE);
    hw->topology_set_type_filter(topology, HWLOC_OBJ_PACKAGE, HWLOC_TYPE_FILTER_KEEP_ALL);
    hw->topology_set_type_filter(topology, HWLOC_OBJ_L3CACHE, HWLOC_TYPE_FILTER_KEEP_ALL);
    for (size_t i = 0; with_pci && i < RLX_COUNT_OF(pci); i++)
        hw->topology_set_type_filter(topology, pci[i], HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
}

static bool is_network(const struct hwloc_obj *object)
{
    return object->name && (object->attr->osdev.type == HWLOC_OBJ_OSDEV_NETWORK ||
                            object->attr->osdev.type == HWLOC_OBJ_OSDEV_OPENFABRICS);
}

/* Fills in what the object alone says. Returns false for one of no interest. */
static bool describe(const functions *hw, const struct hwloc_obj *object, rlx_part *part)
{
    const struct hwloc_pcidev_attr_s *card = &object->attr->pcidev;
    switch (object->type) {
    case HWLOC_OBJ_BRIDGE:
        part->kind = RLX_PART_PCI;
        return true;
    case HWLOC_OBJ_PCI_DEVICE:
        part->kind = card->vendor_id == NVIDIA && card->class_id >> 8 == DISPLAY_CLASS
                         ? RLX_PART_GPU
                         : RLX_PART_PCI;
        part->pci = rlx_pci_address(card->domain, card->bus, card->dev);
        return true;
    case HWLOC_OBJ_OS_DEVICE:
        if (!is_network(object) || object->parent->type != HWLOC_OBJ_PCI_DEVICE)
            return false;
        part->kind = RLX_PART_NETWORK;
        part->speed = object->parent->attr->pcidev.linkspeed;
        snprintf(part->name.text, sizeof part->name.text, "%s", object->name);
        return true;
    case HWLOC_OBJ_PU:
        return false;
    default:
        part->kind = RLX_PART_CORES;
        for (int core = -1;
             (core = hw->bitmap_next(object->cpuset, core)) >= 0 && core < CPU_SETSIZE;)
            CPU_SET(core, &part->cores);
        return true;
    }
}

/* Adds the object and all inside it. Returns false if there is no memory.
 * NOLINTNEXTLINE(misc-no-recursion): as deep as the machine's tree */
static bool add(const functions *hw, rlx_machine *m, const struct hwloc_obj *object, int parent)
{
    const int index = (int)m->parts.count;
    rlx_part part = {.parent = parent,
                     .home = parent == RLX_NO_PART ? RLX_NO_PART : m->parts.at[parent].home};
    if (!describe(hw, object, &part))
        return true;
    if (object->memory_first_child) {
        part.home = index;
        part.numa = (int)object->memory_first_child->os_index; /* the first is ordinary memory */
    }
    if (!RLX_PUSH(m->parts, part))
        return false;

    bool homes_differ = false;
    for (const struct hwloc_obj *child = object->first_child; child; child = child->next_sibling) {
        const size_t first = m->parts.count;
        if (!add(hw, m, child, index))
            return false;
        if (first < m->parts.count && object->arity == 1)
            part.home = m->parts.at[first].home;
        homes_differ |= first < m->parts.count && m->parts.at[first].home != part.home;
    }
    m->parts.at[index].home = homes_differ ? RLX_NO_PART : part.home;
    for (const struct hwloc_obj *child = object->io_first_child; child; child = child->next_sibling)
        if (!add(hw, m, child, index))
            return false;
    m->parts.at[index].end = (int)m->parts.count;
    return true;
}

static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

void rlx_machine_read(rlx_machine *m, bool with_pci)
{
    const char *synthetic = variable("HWLOC_SYNTHETIC"), *xml = variable("HWLOC_XMLFILE");
    functions hw;
    hwloc_topology_t topology;
    *m = (rlx_machine){.source = "hwloc cannot read the machine"};
    if (!load(&hw, m) || hw.topology_init(&topology) != 0)
        return;

    /* hwloc would find those variables itself, but pass over a bad one without a word. */
    ask_for_little(&hw, topology, with_pci);
    const int refused = synthetic ? hw.topology_set_synthetic(topology, synthetic)
                        : xml     ? hw.topology_set_xml(topology, xml)
                                  : 0;
    if (!refused && hw.topology_load(topology) == 0 &&
        add(&hw, m, hw.get_obj_by_depth(topology, 0, 0), RLX_NO_PART)) {
        m->is_real = hw.topology_is_thissystem(topology);
        snprintf(m->source, sizeof m->source, "hwloc%s",
                 m->is_real ? "" : ", for another machine than this");
    } else {
        m->parts.count = 0;
        if (synthetic || xml)
            RLX_WARN("hwloc cannot read the machine that %s describes, so rlx has no topology",
                     synthetic ? "HWLOC_SYNTHETIC" : "HWLOC_XMLFILE");
    }
    hw.topology_destroy(topology);
}
