if(NOT TARGET norma::distributed)
  return()
endif()

norma_add_program(norma-distributed-tests ../support/main.cpp world_test.cpp data_parallel_test.cpp)
target_link_libraries(norma-distributed-tests PRIVATE norma::distributed doctest::doctest OpenMP::OpenMP_CXX)
target_compile_definitions(norma-distributed-tests PRIVATE DOCTEST_CONFIG_SUPER_FAST_ASSERTS
  NORMA_HAS_NCCL=$<BOOL:${NORMA_HAS_NCCL}>)
norma_join_sources(norma-distributed-tests)
set_source_files_properties(../support/main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
norma_add_program(norma-failing-rank failing_rank.cpp)
target_link_libraries(norma-failing-rank PRIVATE norma::distributed)
foreach(target norma-distributed-tests norma-failing-rank)
  target_compile_options(${target} PRIVATE -O0)
endforeach()

# Open MPI may run as root and with more ranks than cores, and uses loopback and shared memory alone. It leaks.
set(environment OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
  PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader
  OMPI_MCA_btl_vader_single_copy_mechanism=none OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_mpi_yield_when_idle=1
  NCCL_SOCKET_IFNAME=lo ASAN_OPTIONS=detect_leaks=0)

# The ranks take all cores, so no other test runs beside them.
function(add_distributed_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment}" SKIP_RETURN_CODE 77 TIMEOUT 300
    RUN_SERIAL ON)
endfunction()

set(tests $<TARGET_FILE:norma-distributed-tests>)
add_distributed_test(distributed-alone ${tests} --test-suite=cpu)
add_distributed_test(gpu-distributed-alone ${tests} --test-suite=gpu)
if(NOT MPIEXEC_EXECUTABLE)
  message(STATUS "Norma: found no mpirun, so norma::distributed is tested with one rank")
  return()
endif()
set(launch ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG})
foreach(ranks 2 3)
  add_distributed_test(distributed-${ranks} ${launch} ${ranks} ${tests} --test-suite=cpu)
endforeach()
add_distributed_test(gpu-distributed-2 ${launch} 2 ${tests} --test-suite=gpu)
add_distributed_test(distributed-failures ${CMAKE_COMMAND} -DMPIEXEC=${MPIEXEC_EXECUTABLE}
  -DPROGRAM=$<TARGET_FILE:norma-failing-rank> -P ${CMAKE_CURRENT_SOURCE_DIR}/failures.cmake)
