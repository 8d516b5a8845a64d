// The sizes that define how a window slides over NHWC images.
#pragma once

#include "threads.h"

// The fields of `Geometry` in geometry.py, in their order.
struct Geometry {
  int64_t batch, input[2], inputs, output[2], outputs, groups;
  int64_t window[2], strides[2], dilation[2], before[2], after[2];
  int64_t bytes;  // of one value: 4 for float32, and 2 for bfloat16

  static const Geometry& of(ffi::Span<const int64_t> numbers) {
    return *reinterpret_cast<const Geometry*>(numbers.begin());
  }
  int64_t input_size() const { return input[0] * input[1] * inputs; }
  int64_t output_size() const { return output[0] * output[1] * outputs; }
};
