/* NVML, opened with dlopen. Toolkits need not carry nvml.h, so the little that is used is declared
 * here; a test holds it against the real header. */
#ifndef OH_DRIVER_NVML_H
#define OH_DRIVER_NVML_H

typedef struct nvmlDevice_st *oh_nvml_device;

enum {
    OH_NVML_SUCCESS = 0,
    OH_NVML_ERROR_INVALID_ARGUMENT = 2,
    OH_NVML_ERROR_NOT_SUPPORTED = 3,
    OH_NVML_ERROR_FUNCTION_NOT_FOUND = 13,

    OH_NVML_NVLINK_MAX_LINKS = 36,
    OH_NVML_FI_DEV_NVLINK_GET_STATE = 165,
    OH_NVML_NVLINK_STATE_ACTIVE = 1,
    OH_NVML_NVLINK_STATE_SLEEP = 2,
    OH_NVML_FEATURE_ENABLED = 1,
    OH_NVML_NVLINK_CAP_P2P_SUPPORTED = 0,
    OH_NVML_NVLINK_DEVICE_TYPE_GPU = 0,
    OH_NVML_NVLINK_DEVICE_TYPE_IBMNPU = 1,
    OH_NVML_NVLINK_DEVICE_TYPE_SWITCH = 2,
    OH_NVML_NVLINK_DEVICE_TYPE_UNKNOWN = 0xff,

    OH_NVML_GPU_FABRIC_STATE_IN_PROGRESS = 2,
    OH_NVML_GPU_FABRIC_STATE_COMPLETED = 3,

    OH_NVML_TOPOLOGY_SINGLE = 10,
    OH_NVML_TOPOLOGY_MULTIPLE = 20,
    OH_NVML_TOPOLOGY_HOSTBRIDGE = 30,
    OH_NVML_TOPOLOGY_NODE = 40,
    OH_NVML_DEVICE_MIG_ENABLE = 1,
};

/* nvmlPciInfo_t */
typedef struct {
    char busIdLegacy[16];
    unsigned domain, bus, device, pciDeviceId, pciSubSystemId;
    char busId[32];
} oh_nvml_pci;

/* nvmlFieldValue_t */
typedef struct {
    unsigned fieldId, scopeId;
    long long timestamp, latencyUsec;
    int valueType, nvmlReturn;
    union {
        unsigned uiVal;
        unsigned long long ullVal;
    } value;
} oh_nvml_field;

/* nvmlGpuFabricInfo_v2_t, which every driver that onehop runs on knows. */
typedef struct {
    unsigned version;
    unsigned char clusterUuid[16];
    int status;
    unsigned cliqueId;
    unsigned char state;
    unsigned healthMask;
} oh_nvml_fabric;
#define OH_NVML_FABRIC_VERSION ((unsigned)sizeof(oh_nvml_fabric) | 2U << 24)

/* clang-format off */
#define OH_NVML_FUNCTIONS(X) \
    X(int, Init_v2, void) \
    X(const char *, ErrorString, int) \
    X(int, SystemGetDriverVersion, char *, unsigned) \
    X(int, DeviceGetCount_v2, unsigned *) \
    X(int, DeviceGetHandleByIndex_v2, unsigned, oh_nvml_device *) \
    X(int, DeviceGetHandleByUUID, const char *, oh_nvml_device *) \
    X(int, DeviceGetUUID, oh_nvml_device, char *, unsigned) \
    X(int, DeviceGetName, oh_nvml_device, char *, unsigned) \
    X(int, DeviceGetPciInfo_v3, oh_nvml_device, oh_nvml_pci *) \
    X(int, DeviceGetCudaComputeCapability, oh_nvml_device, int *, int *) \
    X(int, DeviceGetMigMode, oh_nvml_device, unsigned *, unsigned *) \
    X(int, DeviceGetTopologyCommonAncestor, oh_nvml_device, oh_nvml_device, int *) \
    X(int, DeviceGetFieldValues, oh_nvml_device, int, oh_nvml_field *) \
    X(int, DeviceGetNvLinkState, oh_nvml_device, unsigned, int *) \
    X(int, DeviceGetNvLinkCapability, oh_nvml_device, unsigned, int, unsigned *) \
    X(int, DeviceGetNvLinkRemoteDeviceType, oh_nvml_device, unsigned, int *) \
    X(int, DeviceGetNvLinkRemotePciInfo_v2, oh_nvml_device, unsigned, oh_nvml_pci *) \
    X(int, DeviceGetGpuFabricInfoV, oh_nvml_device, oh_nvml_fabric *)
/* clang-format on */

typedef struct {
#define OH_NVML_MEMBER(result, name, ...) result (*name)(__VA_ARGS__);
    OH_NVML_FUNCTIONS(OH_NVML_MEMBER)
#undef OH_NVML_MEMBER
} oh_nvml_table;

/* Filled by oh_nvml_open. What an older driver lacks stays null. */
extern oh_nvml_table oh_nvml;

/* Opens and initialises NVML, once per process and for good. Returns NULL, or why it cannot be had;
 * that is no error of the library's, so the last error is left alone. */
const char *oh_nvml_open(void);

/* OH_NVML(DeviceGetCount_v2, &count) calls nvmlDeviceGetCount_v2 and gives NVML's result. */
#define OH_NVML(name, ...)                                                                         \
    (oh_nvml.name ? oh_nvml.name(__VA_ARGS__) : OH_NVML_ERROR_FUNCTION_NOT_FOUND)

#endif
