cmake_minimum_required(VERSION 3.13)
project(BatchTransportExamples C CXX)

find_package(BatchTransport 0.1 REQUIRED)

add_executable(hello hello.c)
target_link_libraries(hello BatchTransport::shared)

add_executable(hello-static hello.c)
target_link_libraries(hello-static BatchTransport::static)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX)
if(MPI_FOUND)
  add_executable(ring ring.cpp)
  target_link_libraries(ring BatchTransport::shared MPI::MPI_CXX)
endif()
