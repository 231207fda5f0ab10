# A user's program would need the sanitizers' runtime.
if(NORMA_SANITIZE)
  return()
endif()

if(TARGET norma::distributed)
  set(components distributed)
endif()
find_program(NORMA_GIT git)
find_program(NORMA_SHLIBDEPS dpkg-shlibdeps)

# Each way that a user gets Norma is a script. One whose tool is missing is listed as not run.
function(add_package_test way tool)
  add_test(NAME package-${way} COMMAND ${CMAKE_COMMAND}
    -DWORK=${CMAKE_CURRENT_BINARY_DIR}/${way} -DBUILD_DIR=${PROJECT_BINARY_DIR} -DSOURCE_DIR=${PROJECT_SOURCE_DIR}
    -DGENERATOR=${CMAKE_GENERATOR} -DCXX=${CMAKE_CXX_COMPILER} -DCOMPONENTS=${components} -DEXAMPLES=${NORMA_EXAMPLES}
    ${ARGN} -P ${CMAKE_CURRENT_SOURCE_DIR}/${way}.cmake)
  if(NOT tool)
    set_tests_properties(package-${way} PROPERTIES DISABLED ON)
  endif()
endfunction()

add_package_test(prefix ${CMAKE_COMMAND})
add_package_test(deb ${NORMA_SHLIBDEPS} -DCPACK=${CMAKE_CPACK_COMMAND})
add_package_test(fetch ${NORMA_GIT} -DGIT=${NORMA_GIT} -DHAS_CUDA=${NORMA_HAS_CUDA} -DNVCC=${CMAKE_CUDA_COMPILER}
  -DLAUNCHER=${CMAKE_CXX_COMPILER_LAUNCHER})
