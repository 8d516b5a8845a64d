// Attention and its gradient on [batch, length, heads, size], which store no matrix of scores.
// A task is one head of one example. It takes 16 queries at a time, one in each lane of a line, so
// that softmax adds whole lines, and the bits depend neither on the threads nor on the processor.
#pragma once

#include <cfloat>
#include <cmath>

#include "threads.h"

namespace attention {

constexpr int64_t kTile = 16;
constexpr float kHidden = -0.7f * FLT_MAX;  // the score of a key that is not seen, as in JAX
constexpr int kRows = kLanes / 2;           // whose sums fill eight registers

inline int64_t whole_tiles(int64_t count) { return rounded_up(count, kTile); }

// A matrix whose element (i, k) is at data[i * down + k * across].
struct View {
  const float* data;
  int64_t down, across;
};

// Sets or adds to c[i][0:16] the sum over k of a(i, k) * b[k][0:16], for `rows` rounded up to 8.
inline void multiply(View a, const float* b, float* c, int64_t stride, int64_t rows, int64_t depth,
                     bool adds = false) {
  constexpr int kParts = kTile / kLanes;
  for (int64_t first = 0; first < rows; first += kRows) {
    Vector sums[kRows][kParts] = {};
    for (int64_t k = 0; k < depth; ++k) {
      auto* line = reinterpret_cast<const Vector*>(b + k * stride);
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i)
#pragma GCC unroll 2
        for (int n = 0; n < kParts; ++n)
          sums[i][n] += a.data[(first + i) * a.down + k * a.across] * line[n];
    }
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i)
#pragma GCC unroll 2
      for (int n = 0; n < kParts; ++n) {
        Vector& place = reinterpret_cast<Vector*>(c + (first + i) * stride)[n];
        place = adds ? place + sums[i][n] : sums[i][n];
      }
  }
}

// Returns e^x for x <= 0, in a form that the compiler vectorises: 2^n times a Taylor series.
inline float exponential(float x) {
  constexpr float kRounder = 12582912;  // adding 1.5 * 2^23 leaves n in the lowest bits
  float shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  float r = x - n * 0.693359375f + n * 2.12194440e-4f;
  float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
  float series = 1 + r * (1 + r * (0.5f + r * (1 / 6.f + r * tail))), power;
  uint32_t bits;
  std::memcpy(&bits, &shifted, sizeof bits);
  bits = (bits + 127) << 23;
  std::memcpy(&power, &bits, sizeof power);
  return x < -60 ? 0 : series * power;  // smaller weights would make slow, subnormal products
}

// One head of one example in an array. Here it is float32, with its sizes padded to whole tiles.
struct Head {
  int64_t length, size, width, start, stride;
  Zeros values;

  // With fewer heads than there are tasks for an example, several tasks share one.
  Head(const Numbers& x, int64_t task, int64_t heads)
      : length(x.dimensions()[1]),
        size(x.dimensions()[3]),
        width(whole_tiles(size)),
        stride(x.dimensions()[2] * size),
        values(whole_tiles(length) * width) {
    start = task / heads * length * stride + task % heads / (heads / x.dimensions()[2]) * size;
  }
  float* row(int64_t n) { return values.data + n * width; }
  View view() const { return {values.data, width, 1}; }
  View transposed() const { return {values.data, 1, width}; }

  void read(const Numbers& x, float scale = 1) {
    with_values(x, [&](auto* given) {
      for (int64_t n = 0; n < length; ++n) {
        float* to = row(n);
#pragma omp simd
        for (int64_t i = 0; i < size; ++i) to[i] = wide(given[start + n * stride + i]) * scale;
      }
    });
  }
  void write(const Numbers& x, float scale = 1) {
    with_values(x, [&](auto* result) {
      for (int64_t n = 0; n < length; ++n) {
        const float* from = row(n);
#pragma omp simd
        for (int64_t i = 0; i < size; ++i) store(result[start + n * stride + i], from[i] * scale);
      }
    });
  }
  // A tile has the 16 rows from `first` on in its lanes: [width, 16].
  void to_tile(int64_t first, float* tile) {
    for (int64_t n = 0; n < kTile; ++n)
      for (int64_t i = 0; i < size; ++i) tile[i * kTile + n] = row(first + n)[i];
  }
  void from_tile(int64_t first, const float* tile) {
    for (int64_t n = 0; n < kTile; ++n)
      for (int64_t i = 0; i < size; ++i) row(first + n)[i] = tile[i * kTile + n];
  }
};

using Mask = ffi::Buffer<ffi::PRED>;  // [batch, 1, queries, keys], or empty

struct Task {
  int64_t heads, length;
  float scale;
  Head query, key, value;
  const bool* mask;
  bool causal;
  Zeros tile, weights;  // [size, 16] and [keys, 16]
  float largest[kTile];

  Task(int64_t n, const Numbers& q, const Numbers& k, const Numbers& v, const Mask& m, bool causal)
      : heads(q.dimensions()[2]),
        length(q.dimensions()[1]),
        scale(1 / std::sqrt(float(q.dimensions()[3]))),
        query(q, n, heads),
        key(k, n, heads),
        value(v, n, heads),
        mask(m.element_count() ? m.typed_data() + n / heads * length * length : nullptr),
        causal(causal),
        tile(query.width * kTile),
        weights(whole_tiles(length) * kTile) {
    query.read(q, scale), key.read(k), value.read(v);
  }

  // Returns the number of keys, from the first on, among which are all that the tile's queries see.
  int64_t keys_seen(int64_t first) const {
    int64_t end = std::min(first + kTile, length), count = mask ? 0 : causal ? end : length;
    for (int64_t n = first; mask && n < end; ++n) {
      auto* last = static_cast<const bool*>(memrchr(mask + n * length, 1, causal ? n + 1 : length));
      count = std::max(count, last ? last + 1 - (mask + n * length) : length);
    }
    return count;
  }

  // Fills `weights` with the softmax of the queries from `first` on, and returns its keys' number.
  int64_t weigh(int64_t first) {
    int64_t keys = keys_seen(first);
    float *w = weights.data, total[kTile] = {};
    query.to_tile(first, tile.data);
    multiply(key.view(), tile.data, w, kTile, keys, key.size);
    for (int64_t n = 0; n < std::min(kTile, length - first); ++n) {
      for (int64_t j = first + n + 1; causal && j < keys; ++j) w[j * kTile + n] = kHidden;
      for (int64_t j = 0; mask && j < keys; ++j)
        w[j * kTile + n] = mask[(first + n) * length + j] ? w[j * kTile + n] : kHidden;
    }
    std::fill_n(largest, kTile, kHidden);
    for_lanes(keys,
              [&](int64_t at, int n) { largest[n] = w[at] > largest[n] ? w[at] : largest[n]; });
    for_lanes(keys,
              [&](int64_t at, int n) { total[n] += w[at] = exponential(w[at] - largest[n]); });
    for (float& each : total) each = 1 / each;
    for_lanes(keys, [&](int64_t at, int n) { w[at] *= total[n]; });
    return keys;
  }

  template <typename Visit>
  static void for_lanes(int64_t lines, Visit visit) {
    for (int64_t line = 0; line < lines; ++line)
#pragma omp simd
      for (int n = 0; n < kTile; ++n) visit(line * kTile + n, n);
  }
};

inline ffi::Error forward(ffi::ThreadPool pool, Numbers q, Numbers k, Numbers v, Mask mask,
                          NumbersOut y, bool causal) {
  return guarded([&] {
    for_each(pool, q.dimensions()[0] * q.dimensions()[2], [&](int64_t n) {
      Task t(n, q, k, v, mask, causal);
      Head output(*y, n, t.heads);
      for (int64_t first = 0; first < t.length; first += kTile) {
        int64_t keys = t.weigh(first);
        multiply(t.value.transposed(), t.weights.data, t.tile.data, kTile, output.size, keys);
        output.from_tile(first, t.tile.data);
      }
      output.write(*y);
    });
  });
}

// The gradients of the key and the value are those of each query head, and have the query's shape.
inline ffi::Error gradient(ffi::ThreadPool pool, Numbers dy, Numbers q, Numbers k, Numbers v,
                           Mask mask, NumbersOut dq, NumbersOut dk, NumbersOut dv, bool causal) {
  return guarded([&] {
    for_each(pool, q.dimensions()[0] * q.dimensions()[2], [&](int64_t n) {
      Task t(n, q, k, v, mask, causal);
      Head given(dy, n, t.heads), of_query(dy, n, t.heads), of_key(dy, n, t.heads),
          of_value(dy, n, t.heads);
      given.read(dy);
      Zeros of_scores(whole_tiles(t.length) * kTile);
      float *w = t.weights.data, *d = of_scores.data, *tile = t.tile.data;
      for (int64_t first = 0; first < t.length; first += kTile) {
        int64_t keys = t.weigh(first);
        given.to_tile(first, tile);
        multiply(t.value.view(), tile, d, kTile, keys, given.size);
        float mean[kTile] = {};
        t.for_lanes(keys, [&](int64_t at, int n) { mean[n] += w[at] * d[at]; });
        t.for_lanes(keys, [&](int64_t at, int n) {
          float of_score = w[at] * (d[at] - mean[n]);
          d[at] = t.largest[n] == kHidden ? 0 : of_score;  // a query that sees no key at all
        });
        for (float* lines : {w, d})  // as `multiply` rounds its rows up
          std::fill(lines + keys * kTile, lines + whole_tiles(keys) * kTile, 0);
        multiply(t.key.transposed(), d, tile, kTile, given.size, keys);
        of_query.from_tile(first, tile);
        for (int64_t i = 0, width = given.width; i < width; i += kTile) {
          multiply({d, kTile, 1}, t.query.row(first) + i, of_key.row(0) + i, width, keys, kTile,
                   true);
          multiply({w, kTile, 1}, given.row(first) + i, of_value.row(0) + i, width, keys, kTile,
                   true);
        }
      }
      of_query.write(*dq, t.scale), of_key.write(*dk), of_value.write(*dv);
    });
  });
}

}  // namespace attention
