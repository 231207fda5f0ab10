# The compiler options of every target of this project.
function(norma_set_options target)
  set_target_properties(${target} PROPERTIES CXX_STANDARD 20 CXX_EXTENSIONS OFF)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  set(warnings -Wall -Wextra -Wpedantic -Wno-missing-field-initializers $<$<BOOL:${NORMA_WERROR}>:-Werror>)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")
  if(NORMA_SANITIZE)
    set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
    target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-fno-omit-frame-pointer>")
    target_link_options(${target} PRIVATE ${sanitizers})
  endif()
endfunction()

# Hides each symbol of a library, or of a part of one, that is not marked NORMA_API or NORMA_INTERNAL_API.
function(norma_hide_symbols target)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endfunction()

# The standard library's templates are visible whatever the compiler is told, so the linker hides those.
function(norma_export_api target)
  set(script ${PROJECT_SOURCE_DIR}/cmake/exports.map)
  # The library's calls of its own functions then skip the PLT, which a small operation notices.
  target_link_options(${target} PRIVATE "LINKER:--version-script=${script},-Bsymbolic-functions")
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${script})
endfunction()

# The options of libnorma's C++, in whichever target it is compiled.
function(norma_set_library_options target)
  norma_set_options(${target})
  norma_hide_symbols(${target})
  norma_join_sources(${target})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/core/include ${PROJECT_SOURCE_DIR}/layers/include)
  target_link_libraries(${target} PRIVATE fmt::fmt hwy::hwy OpenMP::OpenMP_CXX)
  # No errno and no traps, so that loops vectorise. No implicit fused multiply-add, so that a - a stays zero.
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:CXX>:-fno-math-errno -fno-trapping-math -ffp-contract=off -fno-semantic-interposition -fno-plt>)
endfunction()

# Adds sources to libnorma as a target of their own, which may have more options.
function(norma_add_part target)
  add_library(${target} OBJECT ${ARGN})
  norma_set_library_options(${target})
  target_sources(norma PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

# Compiles a target's C++ files as one. Most of a small file's time goes to the headers and templates that its
# neighbours use too. So the names in their unnamed namespaces must differ.
function(norma_join_sources target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endfunction()

# For code that has no inner loop of a training step. GCC takes half as long at this level.
function(norma_optimise_lightly target)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
endfunction()

# A program that finds the library from a moved install prefix too.
function(norma_add_program target)
  add_executable(${target} ${ARGN})
  norma_set_options(${target})
  target_link_libraries(${target} PRIVATE norma::norma fmt::fmt)
  file(RELATIVE_PATH to_library ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(${target} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin
    INSTALL_RPATH $ORIGIN/${to_library})
endfunction()
