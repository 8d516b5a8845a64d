// Arrays in float32 or bfloat16, on which the kernels compute in float32.
#pragma once

#include <cstdint>
#include <cstring>
#include <new>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using FloatsOut = ffi::ResultBuffer<ffi::F32>;
using Numbers = ffi::AnyBuffer;
using NumbersOut = ffi::Result<ffi::AnyBuffer>;
using Half = uint16_t;  // the upper half of a float's bits

#ifdef __AVX512F__
constexpr int kLanes = 16;
#else
constexpr int kLanes = 8;
#endif
using Vector = float __attribute__((vector_size(4 * kLanes)));

inline int64_t rounded_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

// Memory that starts at a cache line.
struct Scratch {
  explicit Scratch(size_t bytes) : data(static_cast<float*>(operator new(bytes + 64, kAligned))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { operator delete(data, kAligned); }
  static constexpr std::align_val_t kAligned{64};
  float* data;
};

struct Zeros : Scratch {
  explicit Zeros(size_t count) : Scratch(4 * count) { std::memset(data, 0, 4 * count); }
  Vector* vectors() const { return reinterpret_cast<Vector*>(data); }
};

inline float wide(float x) { return x; }

inline float wide(Half x) {
  uint32_t bits = uint32_t{x} << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline void store(float& place, float value) { place = value; }

// Rounds to the nearest, and a tie to the even one.
inline void store(Half& place, float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  place = (value == value ? bits + 0x7fff + (bits >> 16 & 1) : 0x7fc00000) >> 16;
}

// Calls a generic function with the array's values, as `float*` or `Half*`.
template <typename Function>
void with_values(const Numbers& x, Function function) {
  if (x.element_type() == ffi::BF16) return function(static_cast<Half*>(x.untyped_data()));
  function(static_cast<float*>(x.untyped_data()));
}

// Returns the values of an array that has the type of `like`.
template <typename T>
T* values_of(const Numbers& x, T* /* like */) {
  return static_cast<T*>(x.untyped_data());
}
