// An outline of torch's C++ API, included in place of torch's own headers, which take nvcc most of a minute.
//
// Host code only has to type-check here, so that its launches instantiate the kernels. Nothing is linked or run, and
// most functions take any arguments. A source that does not compile with this is compiled with the real headers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cassert>
#include <cfloat>
#include <climits>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <initializer_list>
#include <limits>
#include <type_traits>

// torch's headers bring these along. They would be a third of the time for a small source that uses none.
#ifdef KAUDIT_USES_STD
#include <algorithm>
#include <array>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>
namespace c10 {
using std::nullopt;
using std::optional;
template <class T> using List = std::vector<T>;
}  // namespace c10
#endif

#define KAUDIT_EACH_1(f, a, ...) f(a) __VA_OPT__(KAUDIT_EACH_2(f, __VA_ARGS__))
#define KAUDIT_EACH_2(f, a, ...) f(a) __VA_OPT__(KAUDIT_EACH_3(f, __VA_ARGS__))
#define KAUDIT_EACH_3(f, a, ...) f(a) __VA_OPT__(KAUDIT_EACH_4(f, __VA_ARGS__))
#define KAUDIT_EACH_4(f, a, ...) f(a) __VA_OPT__(KAUDIT_EACH_5(f, __VA_ARGS__))
#define KAUDIT_EACH_5(f, a, ...) f(a) __VA_OPT__(KAUDIT_EACH_6(f, __VA_ARGS__))
#define KAUDIT_EACH_6(f, a, ...) f(a) __VA_OPT__(KAUDIT_EACH_7(f, __VA_ARGS__))
#define KAUDIT_EACH_7(f, a, ...) f(a) __VA_OPT__(KAUDIT_EACH_8(f, __VA_ARGS__))
#define KAUDIT_EACH_8(f, a) f(a)
#define KAUDIT_EACH KAUDIT_EACH_1

#define C10_HOST_DEVICE __host__ __device__
#define C10_DEVICE __device__
#define C10_WARP_SIZE 32

namespace c10 {

// Converts as torch's do: through float, by the same instructions.
struct alignas(2) Half {
  unsigned short x;
  Half() = default;
  C10_HOST_DEVICE Half(float value) : x(__half_as_ushort(__float2half(value))) {}
  C10_HOST_DEVICE Half(const __half& value) : x(__half_as_ushort(value)) {}
  C10_HOST_DEVICE operator float() const { return __half2float(__ushort_as_half(x)); }
  C10_HOST_DEVICE operator __half() const { return __ushort_as_half(x); }
};
struct alignas(2) BFloat16 {
  unsigned short x;
  BFloat16() = default;
  C10_HOST_DEVICE BFloat16(float value) : x(__bfloat16_as_ushort(__float2bfloat16(value))) {}
  C10_HOST_DEVICE BFloat16(const __nv_bfloat16& value) : x(__bfloat16_as_ushort(value)) {}
  C10_HOST_DEVICE operator float() const { return __bfloat162float(__ushort_as_bfloat16(x)); }
  C10_HOST_DEVICE explicit operator __nv_bfloat16() const { return __ushort_as_bfloat16(x); }
};
struct Float8_e4m3fn { unsigned char x; };
struct Float8_e5m2 { unsigned char x; };

#define KAUDIT_ARITHMETIC(T, op)                                                              \
  C10_HOST_DEVICE inline T operator op(T a, T b) { return float(a) op float(b); }             \
  C10_HOST_DEVICE inline float operator op(T a, float b) { return float(a) op b; }            \
  C10_HOST_DEVICE inline float operator op(float a, T b) { return a op float(b); }            \
  C10_HOST_DEVICE inline double operator op(T a, double b) { return float(a) op b; }          \
  C10_HOST_DEVICE inline double operator op(double a, T b) { return a op float(b); }          \
  C10_HOST_DEVICE inline T operator op(T a, int b) { return float(a) op float(b); }           \
  C10_HOST_DEVICE inline T operator op(int a, T b) { return float(a) op float(b); }           \
  C10_HOST_DEVICE inline T& operator op##=(T& a, const T& b) { return a = a op b; }
#define KAUDIT_NUMBER(T) KAUDIT_ARITHMETIC(T, +) KAUDIT_ARITHMETIC(T, -) KAUDIT_ARITHMETIC(T, *) KAUDIT_ARITHMETIC(T, /)
KAUDIT_EACH(KAUDIT_NUMBER, Half, BFloat16)

enum class ScalarType {
  Byte, Char, Short, Int, Long, Half, Float, Double, Bool, BFloat16, Float8_e4m3fn, Float8_e5m2, UInt16, UInt32, UInt64
};
#define KAUDIT_DTYPE(name) constexpr auto k##name = ScalarType::name;
KAUDIT_EACH(KAUDIT_DTYPE, Byte, Char, Short, Int, Long, Half, Float, Double)
KAUDIT_EACH(KAUDIT_DTYPE, Bool, BFloat16, Float8_e4m3fn, Float8_e5m2, UInt16, UInt32, UInt64)
constexpr auto kUInt8 = kByte, kInt8 = kChar, kInt16 = kShort, kInt32 = kInt, kInt64 = kLong;
constexpr auto kFloat16 = kHalf, kFloat32 = kFloat, kFloat64 = kDouble;
using Dtype = ScalarType;

enum class DeviceType { CPU, CUDA };
constexpr auto kCPU = DeviceType::CPU, kCUDA = DeviceType::CUDA;
enum class MemoryFormat { Contiguous, Preserve, ChannelsLast, ChannelsLast3d };
enum class Layout { Strided };
constexpr auto kStrided = Layout::Strided;
using DeviceIndex = int8_t;

// A parameter that takes any argument, a braced list included.
struct Any {
  template <class... T> Any(const T&...);
};
#define KAUDIT_ARGUMENTS \
  c10::Any = {}, c10::Any = {}, c10::Any = {}, c10::Any = {}, c10::Any = {}, c10::Any = {}, c10::Any = {}, c10::Any = {}

struct Device {
  Device(DeviceType, int = -1);
  Device(const char*);
  DeviceIndex index() const;
  DeviceType type() const;
  bool is_cuda() const, is_cpu() const, operator==(const Device&) const, operator!=(const Device&) const;
};

template <class T> struct ArrayRef {
  ArrayRef();
  ArrayRef(const T&);
  ArrayRef(std::initializer_list<T>);
  ArrayRef(const T*, size_t);
  const T &operator[](size_t) const, &back() const, &front() const, *begin() const, *end() const, *data() const;
  size_t size() const;
#ifdef KAUDIT_USES_STD
  ArrayRef(const std::vector<T>&);
  std::vector<T> vec() const;
#endif
  ArrayRef slice(size_t, size_t = 0) const;
  bool empty() const, equals(ArrayRef) const, operator==(ArrayRef) const, operator!=(ArrayRef) const;
};
using IntArrayRef = ArrayRef<int64_t>;

struct Scalar {
  template <class T> Scalar(T);
  template <class T> T to() const;
  float toFloat() const;
  double toDouble() const;
};

#define KAUDIT_OPTION(name) TensorOptions name(Any) const;
struct TensorOptions {
  template <class... T> TensorOptions(const T&...);
  KAUDIT_EACH(KAUDIT_OPTION, dtype, layout, requires_grad, pinned_memory, memory_format)
  TensorOptions device(Any, Any = {}) const;
};
TensorOptions dtype(Any), device(Any);

namespace cuda {
struct CUDAStream {
  operator cudaStream_t() const;
  cudaStream_t stream() const;
  void synchronize() const;
};
CUDAStream getCurrentCUDAStream(int = -1), getDefaultCUDAStream(int = -1), getStreamFromPool(KAUDIT_ARGUMENTS);
CUDAStream getStreamFromExternal(cudaStream_t, int);
void setCurrentCUDAStream(CUDAStream), synchronize(int = -1);
using CUDAGuard = Any;
using OptionalCUDAGuard = Any;
using CUDAStreamGuard = Any;
DeviceIndex current_device();
cudaDeviceProp *getCurrentDeviceProperties(), *getDeviceProperties(int);
}  // namespace cuda

using DeviceGuard = Any;
using OptionalDeviceGuard = Any;
struct NoGradGuard {};

// The ops that are both a method and a function.
#define KAUDIT_OPS(f)                                                                      \
  KAUDIT_EACH(f, clone, reshape, flatten, permute, transpose, t, squeeze, unsqueeze)       \
  KAUDIT_EACH(f, narrow, select, slice, index_select, gather, flip, as_strided, detach)    \
  KAUDIT_EACH(f, add, sub, mul, div, pow, neg, abs, clamp)                                 \
  KAUDIT_EACH(f, exp, log, sqrt, rsqrt, tanh, sigmoid, relu, softmax)                      \
  KAUDIT_EACH(f, sum, mean, var, cumsum, argmax, argsort, amax, log_softmax)               \
  KAUDIT_EACH(f, matmul, mm, bmm, addmm, triu, tril)
#define KAUDIT_METHOD(name) Tensor name(KAUDIT_ARGUMENTS) const;
#define KAUDIT_FUNCTION(name) Tensor name(KAUDIT_ARGUMENTS);

struct Tensor {
  Tensor();
  void *data_ptr() const, *mutable_data_ptr() const;
  const void* const_data_ptr() const;
  template <class T> T* data_ptr() const;
  template <class T> T* mutable_data_ptr() const;
  template <class T> const T* const_data_ptr() const;
  template <class T> T* data() const;
  template <class T> T item() const;
  Scalar item() const;
  int64_t size(int64_t) const, stride(int64_t) const, numel() const, dim() const, ndimension() const;
  int64_t element_size() const, get_device() const, storage_offset() const;
  size_t nbytes() const, itemsize() const;
  IntArrayRef sizes() const, strides() const;
  ScalarType scalar_type() const, dtype() const, type() const;
  Device device() const;
  TensorOptions options() const;
  bool is_cuda() const, is_cpu() const, defined() const, is_floating_point() const, is_contiguous(Any = {}) const;
  Tensor operator[](Any) const, operator-() const;
  KAUDIT_OPS(KAUDIT_METHOD)
  KAUDIT_EACH(KAUDIT_METHOD, contiguous, to, toType, type_as, cpu, cuda, view, view_as)
  KAUDIT_EACH(KAUDIT_METHOD, expand, expand_as, repeat, new_empty, new_zeros, resize_, copy_, zero_)
  KAUDIT_EACH(KAUDIT_METHOD, fill_, add_, sub_, mul_, div_)
};
#define KAUDIT_OPERATOR(op)                                                                \
  template <class A, class B, class = std::enable_if_t<std::is_same_v<A, Tensor> || std::is_same_v<B, Tensor>>> \
  Tensor operator op(const A&, const B&);
KAUDIT_EACH(KAUDIT_OPERATOR, +, -, *, /)
Device device_of(const Tensor&);

}  // namespace c10

namespace at {
using namespace c10;
using c10::Tensor;
KAUDIT_OPS(KAUDIT_FUNCTION)
KAUDIT_EACH(KAUDIT_FUNCTION, empty, zeros, ones, full, empty_like, zeros_like, ones_like, full_like)
KAUDIT_EACH(KAUDIT_FUNCTION, empty_strided, from_blob, tensor, arange, rand, randn, cat, stack)
KAUDIT_EACH(KAUDIT_FUNCTION, linear, conv1d, conv2d, conv3d, gelu, silu, mm_out, matmul_out)
namespace detail {
KAUDIT_FUNCTION(empty_cuda)
}
}  // namespace at

namespace torch {
using namespace at;
struct Library {
  template <class... T> Library& def(T&&...);
  template <class... T> Library& impl(T&&...);
};
}  // namespace torch

namespace pybind11 {
struct arg {
  arg(const char*);
  arg operator=(c10::Any);
};
struct object {
  template <class... T> object(const T&...);
};
using tuple = object;
template <class... T> object make_tuple(const T&...);
template <class... T> object init();
struct module_ : torch::Library {
  const char*& doc();
};
template <class... T> struct class_ : torch::Library {
  class_(module_&, const char*);
};
}  // namespace pybind11
namespace py = pybind11;

#define PYBIND11_MODULE(name, m) static void kaudit_bindings(pybind11::module_& m)
#define TORCH_LIBRARY(name, m) static void kaudit_library_##name(torch::Library& m)
#define TORCH_LIBRARY_IMPL(name, key, m) static void kaudit_library_##name##key(torch::Library& m)

#define TORCH_CHECK(condition, ...) if (!(condition)) { (void)c10::Any(__VA_ARGS__); }
#define TORCH_INTERNAL_ASSERT TORCH_CHECK
#define AT_ASSERTM TORCH_CHECK
#define AT_ERROR(...) TORCH_CHECK(false, __VA_ARGS__)
#define C10_CUDA_CHECK(call) do { (void)cudaError_t(call); } while (0)
#define AT_CUDA_CHECK C10_CUDA_CHECK
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())

#define KAUDIT_AS(T, ...) { using scalar_t = T; (void)__VA_ARGS__(); }
#define KAUDIT_AS_NARROW(dtype, ...) \
  { using scalar_t = std::conditional_t<dtype == c10::kHalf, c10::Half, c10::BFloat16>; (void)__VA_ARGS__(); }
#define KAUDIT_AS_WIDE(dtype, ...) (void)(dtype); KAUDIT_AS(double, __VA_ARGS__) KAUDIT_AS(float, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES(dtype, name, ...) [&] { KAUDIT_AS_WIDE(dtype, __VA_ARGS__) }()
#define AT_DISPATCH_FLOATING_TYPES_AND(extra, dtype, name, ...) \
  [&] { KAUDIT_AS_WIDE(dtype, __VA_ARGS__) KAUDIT_AS_NARROW(extra, __VA_ARGS__) }()
#define AT_DISPATCH_FLOATING_TYPES_AND2(first, second, dtype, name, ...) \
  [&] { KAUDIT_AS_WIDE(dtype, __VA_ARGS__) KAUDIT_AS_NARROW(first, __VA_ARGS__) KAUDIT_AS_NARROW(second, __VA_ARGS__) }()
#define AT_DISPATCH_FLOATING_TYPES_AND_HALF(...) AT_DISPATCH_FLOATING_TYPES_AND(c10::kHalf, __VA_ARGS__)
