# Installs Norma, moves the prefix, and builds and runs the README's program against it.
set(work ${BUILD_DIR}/package-test)
file(REMOVE_RECURSE ${work})

function(run)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE output ECHO_OUTPUT_VARIABLE COMMAND_ERROR_IS_FATAL ANY)
  set(output "${output}" PARENT_SCOPE)
endfunction()

run(${CMAKE_COMMAND} --install ${BUILD_DIR} --prefix ${work}/first)
file(RENAME ${work}/first ${work}/moved)

file(READ ${SOURCE_DIR}/README.md readme)
if(NOT readme MATCHES "```cpp\n([^`]*)```")
  message(FATAL_ERROR "README.md has no C++ program")
endif()
file(WRITE ${work}/readme.cpp "${CMAKE_MATCH_1}")

run(${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR} -B ${work}/build -DCMAKE_CXX_COMPILER=${CXX}
    -DCMAKE_PREFIX_PATH=${work}/moved -DREADME_SOURCE=${work}/readme.cpp)
run(${CMAKE_COMMAND} --build ${work}/build)
run(${work}/build/readme)
if(NOT output MATCHES "loss ([0-9.e-]+)\n" OR NOT CMAKE_MATCH_1 LESS 0.05 OR NOT output MATCHES "gradcheck passed")
  message(FATAL_ERROR "The README's program did not learn, or its gradcheck failed")
endif()

if(EXAMPLES)
  run(${work}/moved/bin/norma-mlp --help)
endif()
