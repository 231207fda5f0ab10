# FetchContent, from a git repository of the source as it is now.
include(${CMAKE_CURRENT_LIST_DIR}/steps.cmake)

foreach(part CMakeLists.txt cmake core cuda distributed examples layers tests)
  file(COPY ${SOURCE_DIR}/${part} DESTINATION ${WORK}/repository)
endforeach()
# Inside a git hook, these name the checkout's repository.
foreach(variable GIT_DIR GIT_INDEX_FILE GIT_WORK_TREE)
  unset(ENV{${variable}})
endforeach()
set(git ${GIT} -C repository -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false)
run(${git} init --quiet --initial-branch=main)
run(${git} add --force .)
run(${git} commit --quiet --no-verify --message=source)
set(fetch -DREPOSITORY=file://${WORK}/repository -DCMAKE_EXPORT_COMPILE_COMMANDS=ON)

# As a user would, with CUDA if it is there and with no build type. That takes many minutes, so it is only configured.
# SKBUILD is set if pip builds the user's project, which still gets the whole library.
if(HAS_CUDA)
  set(ENV{CUDACXX} ${NVCC})
endif()
configure_user(${fetch} -DSKBUILD=2 -DCMAKE_BUILD_TYPE= -DCMAKE_CXX_FLAGS= -DNORMA_CUDA=${HAS_CUDA} -DCOMPONENTS=${COMPONENTS})
file(READ ${user_build}/compile_commands.json commands)
if(NOT commands MATCHES "-O3[^\n]*norm/rows.cpp" OR commands MATCHES "-O3[^\n]*readme.cpp")
  message(FATAL_ERROR "With no build type, Norma and nothing else needs to be optimised")
endif()
if(commands MATCHES "norma-(src|build)/(tests|examples)/")
  message(FATAL_ERROR "As a subproject, Norma builds its tests or examples")
endif()
if(HAS_CUDA AND NOT commands MATCHES "norm\\.cu")
  message(FATAL_ERROR "As a subproject, Norma does not build its CUDA back end")
endif()

# A second build of the library takes minutes, so this one is the cheapest that there is.
configure_user(${fetch} -DNORMA_CUDA=OFF -DNORMA_NATIVE=ON -DCOMPONENTS=${COMPONENTS} -DCMAKE_CXX_FLAGS=-O0
               -DCMAKE_CXX_COMPILER_LAUNCHER=${LAUNCHER} -DCMAKE_CXX_VISIBILITY_PRESET=hidden)
check_user()
