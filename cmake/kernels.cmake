# The kernels keep vectors in arrays, which SVE's sizeless types do not allow.
set(kernel_definitions
  "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_SSSE3)")
