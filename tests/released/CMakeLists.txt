# Shows that code written for a release still builds and runs. The folder 0.1.0 holds the programs and the fragments of
# that release's manual and README, byte for byte. If one of them fails, repair the library and leave the file as it is.
include(../docs/Programs.cmake)

set(release ${CMAKE_CURRENT_SOURCE_DIR}/0.1.0)
foreach(program distributed-1 first-model-1 formats-1 from-pytorch-1 own-layers-1 readme)
  add_manual_program(released-${program} ${release}/${program}.cpp)
endforeach()
# Their #include "tests/docs/context.hpp" finds the release's copy, because a compiler looks beside the source first.
add_manual_fragments(released-fragments ${release}/fragments.cpp)

add_manual_program(released-headers ${CMAKE_CURRENT_SOURCE_DIR}/headers.cpp)
target_link_libraries(released-headers PRIVATE fmt::fmt)
# The header of norma::distributed needs no MPI, so every build can include it.
target_include_directories(released-headers PRIVATE ${PROJECT_SOURCE_DIR}/distributed/include)
