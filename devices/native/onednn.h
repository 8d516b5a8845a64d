// Running one of oneDNN's primitives on the calling thread.
#pragma once

#include "dnnl.hpp"
#include "threads.h"

using dnnl::memory;

inline const dnnl::engine& engine() {
  static auto* cpu = new dnnl::engine(dnnl::engine::kind::cpu, 0);  // XLA's threads outlive main
  return *cpu;
}

struct Argument {
  int role;
  const memory::desc& layout;
  void* data;
};

inline void execute(const dnnl::primitive& primitive, std::initializer_list<Argument> arguments) {
  OneThread alone;
  std::unordered_map<int, memory> memories;
  for (auto& each : arguments)
    memories.emplace(each.role, memory(each.layout, engine(), each.data));
  primitive.execute(dnnl::stream(engine()), memories);
}

// oneDNN would also imitate bfloat16 on other processors, more slowly than it computes in float32.
inline bool has_bfloat16() {
  auto wanted = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_bf16);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & wanted) == wanted;
}
