// Python's arrays, and the checks that every binding makes of them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "matmul/layout.h"

namespace tokenmill::bindings {

namespace nb = nanobind;

template <class T, int Dims>
using Array = nb::ndarray<T, nb::ndim<Dims>, nb::c_contig, nb::device::cpu>;
using Rows = Array<const float, 2>;
using OutRows = Array<float, 2>;
using Indices = Array<const int32_t, 1>;
using Vector = Array<const float, 1>;

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

inline Format to_format(const std::string& name) {
  using enum Format;
  static constexpr std::pair<const char*, Format> kNames[] = {
      {"bfloat16", kBf16}, {"float16", kF16}, {"float32", kF32}, {"e4m3", kE4M3},
      {"e5m2", kE5M2},     {"int8", kInt8},   {"int4", kInt4},   {"e2m1", kE2M1}};
  for (const auto& [own, format] : kNames) {
    if (name == own) return format;
  }
  throw std::invalid_argument("the format is unknown");
}

template <class A>
int size(const A& array, int axis = 0) {
  require(array.shape(axis) <= INT32_MAX / 2, "an array is too long");
  return int(array.shape(axis));
}

inline void require_below(const int32_t* indices, int count, int64_t limit, const char* what) {
  for (int i = 0; i < count; ++i) require(indices[i] >= 0 && indices[i] < limit, what);
}

template <class A>
void require_shape_of(const OutRows& out, const A& other, const char* what = "the shapes differ") {
  require(size(other) == size(out) && size(other, 1) == size(out, 1), what);
}

template <class A>
const float* data_or_null(const std::optional<A>& array) {
  return array ? array->data() : nullptr;
}

}  // namespace tokenmill::bindings
