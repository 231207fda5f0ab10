# The CPU's vector code is compiled once for each instruction set, into objects of its own, and core/cpu/backend.cpp
# chooses among them at run time. So a native build compiles one of them, and a later full build adds only the others.
set(NORMA_EXACT_SOURCES core/cpu/norm/rows.cpp core/cpu/norm/columns.cpp core/cpu/norm/steps.cpp core/cpu/reduce.cpp
  core/cpu/update.cpp core/cpu/clip.cpp core/cpu/gemv.cpp)
# In these, each formula stands alone and most are polynomials, so the compiler may fuse a product and a sum.
set(NORMA_FUSED_SOURCES core/cpu/elementwise.cpp core/cpu/softmax.cpp core/cpu/random.cpp core/cpu/window.cpp)
set(NORMA_CPU_KERNEL_SOURCES ${NORMA_EXACT_SOURCES} ${NORMA_FUSED_SOURCES} core/cpu/backend.cpp)

# The rows take as long as the others together, and backend.cpp includes itself.
set_source_files_properties(core/cpu/norm/rows.cpp core/cpu/backend.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(NORMA_SANITIZE)
  # With these checks, each inlined vector stays in memory, and the norms take gigabytes and many minutes to compile.
  set_source_files_properties(core/cpu/norm/rows.cpp core/cpu/norm/columns.cpp core/cpu/norm/steps.cpp
    PROPERTIES COMPILE_OPTIONS
    "-fno-sanitize-address-use-after-scope;-fno-sanitize=null,alignment,pointer-overflow,object-size,vptr,bounds")
endif()

# Sets `result` to the Highway targets of an x86-64 build, the best first.
function(norma_choose_x86_targets result)
  set(${result} AVX3 AVX2 SSE4 SCALAR PARENT_SCOPE)
  if(NOT NORMA_NATIVE)
    return()
  endif()
  include(CheckCXXSourceRuns)
  set(CMAKE_REQUIRED_LIBRARIES hwy::hwy)
  foreach(target AVX3 AVX2 SSE4 SCALAR)
    set(${result} ${target} PARENT_SCOPE)
    check_cxx_source_runs("#include <hwy/targets.h>\nint main() { return !(hwy::SupportedTargets() & HWY_${target}); }"
                          NORMA_CPU_HAS_${target})
    if(NORMA_CPU_HAS_${target})
      return()
    endif()
  endforeach()
endfunction()

# The arguments after `name` are the definitions that choose Highway's target.
function(norma_add_instruction_set name)
  norma_add_part(${name} ${NORMA_EXACT_SOURCES})
  norma_add_part(${name}_fused ${NORMA_FUSED_SOURCES})
  target_compile_options(${name}_fused PRIVATE -ffp-contract=fast)
  foreach(part ${name} ${name}_fused)
    target_compile_definitions(${part} PRIVATE HWY_COMPILE_ONLY_STATIC ${ARGN})
  endforeach()
endfunction()

function(norma_add_cpu_kernels)
  norma_add_part(norma_cpu_dispatch core/cpu/backend.cpp)
  if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    # The instruction set that the compiler's flags promise, such as NEON. The norms keep vectors in arrays, which the
    # sizeless vectors of SVE and RVV cannot be in.
    set(sized "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)")
    norma_add_instruction_set(norma_cpu ${sized})
    target_compile_definitions(norma_cpu_dispatch PRIVATE HWY_COMPILE_ONLY_STATIC ${sized})
    return()
  endif()
  norma_choose_x86_targets(targets)
  # Highway enables a target by pragma and not by flag, so the inline functions that all objects share run anywhere.
  foreach(target IN LISTS targets)
    string(TOLOWER norma_cpu_${target} name)
    # Without EMU128, Highway's fallback is SCALAR with every compiler.
    set(baseline HWY_BASELINE_TARGETS=HWY_${target} HWY_BROKEN_EMU128=1)
    norma_add_instruction_set(${name} ${baseline})
  endforeach()
  # The dispatch has the baseline of the last and lowest target.
  list(JOIN targets "|HWY_" built)
  target_compile_definitions(norma_cpu_dispatch PRIVATE ${baseline} "HWY_DISABLED_TARGETS=(~(HWY_${built}))")
endfunction()
