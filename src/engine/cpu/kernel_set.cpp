#include "engine/cpu/kernel_set.h"

#ifdef __x86_64__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace octile::cpu {
namespace {

#ifdef __x86_64__
bool has_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
}

bool has_avx_vnni() { return has_avx2() && __builtin_cpu_supports("avxvnni"); }

bool has_avx512_vnni() {
  return has_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}

/// Linux lends the tile registers only to a process that has asked for them.
bool has_amx() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  return has_avx512_vnni() && __builtin_cpu_supports("amx-int8") && __builtin_cpu_supports("amx-bf16") &&
         ::syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

}  // namespace

std::vector<KernelSet> kernel_sets() {
  return {
#ifdef __x86_64__
      {"amx", has_amx, &kAvx512Vectors, &kAvx512Shorts, &kAvx512Packed, &kAvx512Bytes, &kAmxTiles, nullptr,
       &kAmxBrainFloats},
      {"avx512vnni", has_avx512_vnni, &kAvx512Vectors, &kAvx512Shorts, &kAvx512Packed, &kAvx512Bytes},
      {"avxvnni", has_avx_vnni, &kAvx2Vectors, &kAvxVnniShorts, &kAvxVnniPacked, &kAvxVnniBytes},
      {"avx2", has_avx2, &kAvx2Vectors, &kAvx2Shorts, &kAvx2Packed, nullptr, nullptr, &kAvx2Chains},
#endif
      {"portable", [] { return true; }, &kPortableVectors, &kPortableShorts, &kPortablePacked},
  };
}

}  // namespace octile::cpu
