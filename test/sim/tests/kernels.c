#include "support.h"

#include <string.h>

#define KERNEL(name, body)                                                                         \
    ".visible .entry " name "(.param .u64 to, .param .u64 from, .param .u32 value) {\n"            \
    ".reg .b64 %to, %from, %place; .reg .b32 %value, %word, %block; .reg .pred %p;\n"              \
    "ld.param.u64 %to, [to]; ld.param.u64 %from, [from]; ld.param.u32 %value, [value];\n" body     \
    "\nret; }\n"

#define STORE(word) "st.relaxed.sys.global.u32 [%to], " word ";"
#define COPY "ld.relaxed.sys.global.u32 %word, [%from];" STORE("%word")
#define AWAIT                                                                                      \
    "again: ld.relaxed.sys.global.u32 %word, [%from]; setp.lt.u32 %p, %word, %value;"              \
    "@%p bra again;"

// clang-format off
#define EVERYWHERE \
    KERNEL("store", STORE("%value")) \
    KERNEL("copy", COPY) \
    KERNEL("await", AWAIT) \
    /* *to = *to * 10 + value */ \
    KERNEL("append", "ld.global.u32 %word, [%to]; mad.lo.u32 %word, %word, 10, %value;" STORE("%word")) \
    /* Every thread counts itself in, then waits until *from reaches the value. */ \
    KERNEL("gather", "atom.global.add.u32 %word, [%to], 1;" AWAIT) \
    /* to[ticket] = value + block, with tickets from *from */ \
    KERNEL("queue", "atom.global.add.u32 %word, [%from], 1; mad.wide.u32 %place, %word, 4, %to;" \
                    "mov.u32 %block, %ctaid.x; add.u32 %block, %block, %value;" \
                    "st.global.u32 [%place], %block;")

static const char turing[] = ".version 8.1\n.target sm_75\n.address_size 64\n" EVERYWHERE;
static const char hopper[] = ".version 8.1\n.target sm_90\n.address_size 64\n" EVERYWHERE
    KERNEL("multicast", "multimem.st.relaxed.sys.global.u32 [%to], %value;")
    KERNEL("trigger", "griddepcontrol.launch_dependents;" AWAIT STORE("%value"))
    KERNEL("trigger_and_wait", "griddepcontrol.launch_dependents; griddepcontrol.wait;")
    KERNEL("wait_and_copy", "griddepcontrol.wait;" COPY);
// clang-format on

CUfunction kernel_named(const char *name)
{
    static CUmodule modules[8];
    CUdevice device;
    CUfunction function;
    OK(cuCtxGetDevice(&device));
    if (!modules[device]) {
        int major;
        OK(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
        const char *text = major < 9 ? turing : hopper;
        OK(cuModuleLoadData(&modules[device], text));
        while ((text = strstr(text, ".entry "))) {
            text += strlen(".entry ");
            char *each = strndup(text, strcspn(text, "("));
            OK(cuModuleGetFunction(&function, modules[device], each));
            free(each);
        }
    }
    OK(cuModuleGetFunction(&function, modules[device], name));
    return function;
}

CUresult launch(struct call call)
{
    CUlaunchAttribute attribute = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                   .value.programmaticStreamSerializationAllowed = 1};
    CUlaunchConfig config = {call.blocks ? call.blocks : 1,
                             1,
                             1,
                             call.threads ? call.threads : 1,
                             1,
                             1,
                             0,
                             call.stream,
                             &attribute,
                             call.dependent};
    void *parameters[] = {&call.to, &call.from, &call.value};
    return cuLaunchKernelEx(&config, kernel_named(call.kernel), parameters, NULL);
}
