cmake_minimum_required(VERSION 3.18)
project(heat LANGUAGES CXX)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

add_subdirectory(generated)  # train.py writes it
find_package(OpenMP REQUIRED COMPONENTS CXX)
add_executable(heat heat.cpp)
target_link_libraries(heat PRIVATE conductivity OpenMP::OpenMP_CXX)
