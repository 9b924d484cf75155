// cuBLAS and cuDNN's older API: each product or convolution is one kernel, as long as its arithmetic takes.
#include <cupti_runtime_cbid.h>

#include <cstring>

#include "gpu.h"
using namespace paper;

#define NOTHING(name) \
  API int name() { return 0; }
#define CREATE(name, type)   \
  API int name(type** out) { \
    *out = new type{};       \
    return 0;                \
  }
#define DESTROY(name, type)  \
  API int name(type* made) { \
    delete made;             \
    return 0;                \
  }

// An argument that is not looked at.
typedef void* P;
// cuBLAS and cuDNN give float32 the same number.
constexpr int FLOAT32 = 0;
constexpr int BATCH_COUNT_ATTRIBUTE = 5;
// Floating-point operations per nanosecond. Convolutions in float32 use TF32.
constexpr double PRODUCT_FLOAT32 = 19e3, PRODUCT_HALF = 250e3, CONVOLUTION_FLOAT32 = 60e3, CONVOLUTION_HALF = 150e3;
constexpr double BATCH_NORM_BYTES_PER_ELEMENT = 12;

struct Handle {
  P stream;
};

static int work(P stream, const char* name, double nanoseconds) {
  TRACE(cudaLaunchKernel_v7000);
  launch(stream, name, nanoseconds);
  return 0;
}
static int product(P stream, double multiplications, bool is_float32) {
  return work(stream, is_float32 ? "paper_sgemm" : "paper_hgemm",
              2 * multiplications / (is_float32 ? PRODUCT_FLOAT32 : PRODUCT_HALF));
}

// cuBLAS

API int cublasCreate_v2(Handle** out) {
  need_context(device);
  *out = new Handle{};
  return 0;
}
API int cublasSetStream_v2(Handle* handle, P stream) {
  handle->stream = stream;
  return 0;
}
API int cublasGetMathMode(Handle*, int* mode) {
  *mode = 0;
  return 0;
}
API int cublasGetPointerMode_v2(Handle*, int* mode) {
  *mode = 0;
  return 0;
}
NOTHING(cublasDestroy_v2)
NOTHING(cublasSetMathMode)
NOTHING(cublasSetPointerMode_v2)
NOTHING(cublasSetWorkspace_v2)
NOTHING(cublasSetSmCountTarget)
API int cublasSgemm_v2(Handle* h, int, int, int m, int n, int k) { return product(h->stream, 1.0 * m * n * k, true); }
API int cublasDgemm_v2(Handle* h, int, int, int m, int n, int k) { return product(h->stream, 2.0 * m * n * k, true); }
API int cublasSgemv_v2(Handle* h, int, int m, int n) { return product(h->stream, 1.0 * m * n, true); }
API int cublasSdot_v2(Handle* h, int n) { return product(h->stream, n, true); }
API int cublasDotEx(Handle* h, int n) { return product(h->stream, n, true); }
API int cublasGemmEx(Handle* h, int, int, int m, int n, int k, P, P, int type) {
  return product(h->stream, 1.0 * m * n * k, type == FLOAT32);
}
API int cublasSgemmEx(Handle* h, int, int, int m, int n, int k, P, P, int type) {
  return product(h->stream, 1.0 * m * n * k, type == FLOAT32);
}
API int cublasSgemmStridedBatched(Handle* h, int, int, int m, int n, int k, P, P, int, long, P, int, long, P, P, int,
                                  long, int batch) {
  return product(h->stream, 1.0 * m * n * k * batch, true);
}
API int cublasGemmStridedBatchedEx(Handle* h, int, int, int m, int n, int k, P, P, int type, int, long, P, int, int,
                                   long, P, P, int, int, long, int batch) {
  return product(h->stream, 1.0 * m * n * k * batch, type == FLOAT32);
}

// cuBLASLt

struct Matrix {
  int type;
  double rows, columns;
  int batch = 1;
};
API int cublasLtMatrixLayoutCreate(Matrix** out, int type, uint64_t rows, uint64_t columns) {
  *out = new Matrix{type, 1.0 * rows, 1.0 * columns};
  return 0;
}
API int cublasLtMatrixLayoutSetAttribute(Matrix* matrix, int attribute, int* value) {
  if (attribute == BATCH_COUNT_ATTRIBUTE) matrix->batch = *value;
  return 0;
}
DESTROY(cublasLtMatrixLayoutDestroy, Matrix)
CREATE(cublasLtMatmulDescCreate, Handle)
DESTROY(cublasLtMatmulDescDestroy, Handle)
NOTHING(cublasLtMatmulDescSetAttribute)
CREATE(cublasLtMatmulPreferenceCreate, Handle)
DESTROY(cublasLtMatmulPreferenceDestroy, Handle)
NOTHING(cublasLtMatmulPreferenceSetAttribute)
API int cublasLtMatmulAlgoGetHeuristic(P, P, P, P, P, P, P, int, P, int* found) {
  *found = 1;
  return 0;
}
API int cublasLtMatmul(P, P, P, P, Matrix* a, P, P, P, P, P, P, Matrix* d, P, P, size_t, P stream) {
  return product(stream, a->rows * a->columns * d->columns * d->batch, a->type == FLOAT32);
}

// cuDNN

struct Tensor {
  int type, rank, sizes[8];
  double elements() const {
    double count = 1;
    for (int i = 0; i < rank; i++) count *= sizes[i];
    return count;
  }
};
struct Choice {
  int algorithm, status;
  float time;
  size_t memory;
  int determinism, math, reserved[3];
};
// The one algorithm, which is deterministic and needs no workspace.
static int choose(int* count, Choice* out) {
  *count = 1;
  *out = {.algorithm = 1, .time = 1, .determinism = 1};
  return 0;
}

static int no_bytes(size_t* bytes) {
  *bytes = 0;
  return 0;
}

static int describe(Tensor* tensor, int type, int rank, const int* sizes) {
  *tensor = {type, rank};
  memcpy(tensor->sizes, sizes, rank * sizeof(int));
  return 0;
}
static int convolve(Handle* h, const char* name, Tensor* filter, Tensor* output) {
  double multiplications = output->elements() * filter->elements() / filter->sizes[0];
  return work(h->stream, name,
              2 * multiplications / (filter->type == FLOAT32 ? CONVOLUTION_FLOAT32 : CONVOLUTION_HALF));
}
static int normalise(Handle* h, const char* name, Tensor* input) {
  return work(h->stream, name, BATCH_NORM_BYTES_PER_ELEMENT * input->elements() / MEMORY_BYTES_PER_NS);
}

API int cudnnCreate(Handle** out) { return cublasCreate_v2(out); }
API int cudnnSetStream(Handle* handle, P stream) { return cublasSetStream_v2(handle, stream); }
CREATE(cudnnCreateTensorDescriptor, Tensor)
DESTROY(cudnnDestroyTensorDescriptor, Tensor)
CREATE(cudnnCreateFilterDescriptor, Tensor)
DESTROY(cudnnDestroyFilterDescriptor, Tensor)
CREATE(cudnnCreateConvolutionDescriptor, Handle)
DESTROY(cudnnDestroyConvolutionDescriptor, Handle)
NOTHING(cudnnSetConvolutionNdDescriptor)
NOTHING(cudnnSetConvolutionGroupCount)
NOTHING(cudnnSetConvolutionMathType)
API int cudnnSetTensorNdDescriptor(Tensor* tensor, int type, int rank, const int* sizes) {
  return describe(tensor, type, rank, sizes);
}
API int cudnnSetFilterNdDescriptor(Tensor* tensor, int type, int, int rank, const int* sizes) {
  return describe(tensor, type, rank, sizes);
}
#define DIRECTION(name)                                                                                   \
  API int cudnnGetConvolution##name##Algorithm_v7(P, P, P, P, P, int, int* count, Choice* out) {          \
    return choose(count, out);                                                                            \
  }                                                                                                       \
  API int cudnnFindConvolution##name##AlgorithmEx(P, P, P, P, P, P, P, P, int, int* count, Choice* out) { \
    return choose(count, out);                                                                            \
  }                                                                                                       \
  API int cudnnGetConvolution##name##WorkspaceSize(P, P, P, P, P, int, size_t* bytes) { return no_bytes(bytes); }
DIRECTION(Forward)
DIRECTION(BackwardData)
DIRECTION(BackwardFilter)
API int cudnnConvolutionForward(Handle* h, P, P, P, Tensor* w, P, P, int, P, size_t, P, Tensor* y) {
  return convolve(h, "paper_conv_fprop", w, y);
}
API int cudnnConvolutionBackwardData(Handle* h, P, Tensor* w, P, Tensor* dy) {
  return convolve(h, "paper_conv_dgrad", w, dy);
}
API int cudnnConvolutionBackwardFilter(Handle* h, P, P, P, Tensor* dy, P, P, int, P, size_t, P, Tensor* w) {
  return convolve(h, "paper_conv_wgrad", w, dy);
}
API int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(P, int, int, P, P, P, P, P, size_t* bytes) {
  return no_bytes(bytes);
}
API int cudnnGetBatchNormalizationBackwardExWorkspaceSize(P, int, int, P, P, P, P, P, P, P, size_t* bytes) {
  return no_bytes(bytes);
}
API int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(P, int, int, P, P, size_t* bytes) {
  return no_bytes(bytes);
}
API int cudnnBatchNormalizationForwardTrainingEx(Handle* h, int, int, P, P, Tensor* x) {
  return normalise(h, "paper_bn_fw_tr", x);
}
API int cudnnBatchNormalizationForwardInference(Handle* h, int, P, P, Tensor* x) {
  return normalise(h, "paper_bn_fw_inf", x);
}
API int cudnnBatchNormalizationBackwardEx(Handle* h, int, int, P, P, P, P, Tensor* x) {
  return normalise(h, "paper_bn_bw", x);
}
