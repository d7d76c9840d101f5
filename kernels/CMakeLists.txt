cmake_minimum_required(VERSION 3.18)
project(tokenmill_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(cpu NOMINSIZE cpu/module.cpp cpu/dispatch.cpp cpu/pack.cpp cpu/pool.cpp)
target_link_libraries(cpu PRIVATE Threads::Threads)

# One source, compiled once for each instruction set. Contraction is off because a compiler free to
# fuse a multiply and an add could fuse them for one tile shape and not for another.
function(add_path name lanes)
  add_library(${name} OBJECT cpu/path.cpp)
  target_compile_definitions(${name} PRIVATE TM_PATH=${name} TM_LANES=${lanes})
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=off -fno-strict-aliasing -Wall ${ARGN})
  target_sources(cpu PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

# Of an inline function that several objects define, the linker keeps the first. So the path that
# every machine can run goes first.
add_path(portable 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX512 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_path(avx2 8 -mfma -mf16c -mavx2)
  add_path(avx512 16 ${AVX512})
  add_path(avx512_vnni 16 ${AVX512} -mavx512vnni)
  add_path(avx512_bf16 16 ${AVX512} -mavx512bf16 -mavx512vnni)
  add_path(amx 16 ${AVX512} -mavx512bf16 -mavx512vnni -DTM_AMX)  # It is inline assembly.
endif()

install(TARGETS cpu LIBRARY DESTINATION tokenmill_kernels)
