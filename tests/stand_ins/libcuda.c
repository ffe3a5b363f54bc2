/* A stand-in for CUDA's driver library, under the real cuda-bindings. It shows that the calls are well formed.
 * The GPU's memory is the heap, and work is done at once. A call fails unless it gets back the handle that it was given. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, OUT_OF_MEMORY = 2, INVALID_HANDLE = 400 };
enum { MULTIPROCESSOR_COUNT = 16, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };
enum { CONTEXT = 101, STREAM, GRAPH, EXECUTABLE };
typedef uintptr_t Handle;

int graph_launches;

static int give(Handle* destination, Handle handle) { *destination = handle; return SUCCESS; }
static int expect(Handle given, Handle handle) { return given == handle ? SUCCESS : INVALID_HANDLE; }
static int allocate(void** address, size_t size) { return (*address = malloc(size)) ? SUCCESS : OUT_OF_MEMORY; }
static int copy(void* to, void* from, size_t size, Handle stream) { memcpy(to, from, size); return expect(stream, STREAM); }

int cuInit(unsigned flags) { return SUCCESS; }
int cuDriverGetVersion(int* version) { *version = 99000; return SUCCESS; }
int cuDeviceGet(int* device, int index) { *device = index; return SUCCESS; }
int cuDeviceGetName(char* name, int length, int device) { strcpy(name, "Orin"); return SUCCESS; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
    *value = attribute == CAPABILITY_MAJOR ? 8 : attribute == CAPABILITY_MINOR ? 7 : attribute == MULTIPROCESSOR_COUNT ? 4 : 0;
    return SUCCESS;
}
int cuDevicePrimaryCtxRetain(Handle* context, int device) { return give(context, CONTEXT); }
int cuCtxPushCurrent(Handle context) { return expect(context, CONTEXT); }
int cuCtxPopCurrent(Handle* context) { return give(context, CONTEXT); }
int cuStreamCreate(Handle* stream, unsigned flags) { return give(stream, STREAM); }
int cuStreamSynchronize(Handle stream) { return expect(stream, STREAM); }
int cuStreamDestroy(Handle stream) { return expect(stream, STREAM); }
int cuMemAlloc(void** address, size_t size) { return allocate(address, size); }
int cuMemHostAlloc(void** address, size_t size, unsigned flags) { return allocate(address, size); }
int cuMemFree(void* address) { free(address); return SUCCESS; }
int cuMemFreeHost(void* address) { free(address); return SUCCESS; }
int cuMemcpyHtoDAsync(void* to, void* from, size_t size, Handle stream) { return copy(to, from, size, stream); }
int cuMemcpyDtoHAsync(void* to, void* from, size_t size, Handle stream) { return copy(to, from, size, stream); }
int cuStreamBeginCapture(Handle stream, int mode) { return expect(stream, STREAM); }
int cuStreamEndCapture(Handle stream, Handle* graph) { return give(graph, GRAPH); }
int cuGraphInstantiateWithFlags(Handle* executable, Handle graph, uint64_t flags) {
    return expect(graph, GRAPH) | give(executable, EXECUTABLE);
}
int cuGraphLaunch(Handle executable, Handle stream) {
    graph_launches++;
    return expect(executable, EXECUTABLE) | expect(stream, STREAM);
}
int cuGraphDestroy(Handle graph) { return expect(graph, GRAPH); }
int cuGraphExecDestroy(Handle executable) { return expect(executable, EXECUTABLE); }

int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags, int* status) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    return SUCCESS;
}
