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
if(HAS_CUDA)
  set(ENV{CUDACXX} ${NVCC})
endif()
configure_user(${fetch} -DCMAKE_BUILD_TYPE= -DCMAKE_CXX_FLAGS= -DNORMA_CUDA=${HAS_CUDA} -DCOMPONENTS=${COMPONENTS})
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

# A second build of the library takes minutes. ccache has the main build's objects if that kept its paths relative, as
# ./dev makes it, and if this build's are the same: so it lies in the clone. Without that, the build is the cheapest.
set(clone ${WORK}/build/_deps/norma-src)
cmake_path(GET BUILD_DIR PARENT_PATH above_build)
if(LAUNCHER MATCHES "ccache$" AND "$ENV{CCACHE_BASEDIR}" STREQUAL SOURCE_DIR AND above_build STREQUAL SOURCE_DIR)
  set(ENV{CCACHE_BASEDIR} ${clone})
  set(flags -DCMAKE_BUILD_TYPE=${BUILD_TYPE} -DCMAKE_CXX_FLAGS=${FLAGS} -DNORMA_WERROR=${WERROR})
else()
  set(flags -DCMAKE_BUILD_TYPE= -DCMAKE_CXX_FLAGS=-O0 -DNORMA_NATIVE=ON)
endif()
set(user_build ${clone}/build)
configure_user(${fetch} -DFETCHCONTENT_SOURCE_DIR_NORMA=${clone} -DNORMA_CUDA=OFF -DCOMPONENTS=${COMPONENTS}
               -DCMAKE_CXX_COMPILER_LAUNCHER=${LAUNCHER} ${flags})
check_user()
