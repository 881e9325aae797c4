# Use it with add_subdirectory() and target_link_libraries(your_code PRIVATE ${name}), or build it alone.
cmake_minimum_required(VERSION 3.18)
project(${name} LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE AND CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release)
endif()

add_library(${name} ${name}.cpp)
target_include_directories(${name} PUBLIC "$${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_features(${name} PUBLIC cxx_std_17)

target_compile_options(${name} PRIVATE $$<$$<AND:$$<CONFIG:>,$$<COMPILE_LANG_AND_ID:CXX,GNU,Clang>>:-O2>)  # with no build type

option(${NAME}_NATIVE "Use all the instructions of the processor that builds it" ON)
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-march=native ${NAME}_TAKES_NATIVE)
if(${NAME}_NATIVE AND ${NAME}_TAKES_NATIVE AND NOT CMAKE_CXX_FLAGS MATCHES "-m(arch|cpu)=")
  target_compile_options(${name} PRIVATE $$<$$<COMPILE_LANGUAGE:CXX>:-march=native>)
endif()

${libraries}
