cmake_minimum_required(VERSION 3.25)
project(graphshard VERSION 0.1.0 LANGUAGES NONE)

option(GRAPHSHARD_PYTHON_MODULE "Build the Python extension graphshard._core" OFF)
option(GRAPHSHARD_STATIC "Link the command's libraries statically" OFF)
option(GRAPHSHARD_TESTS "Build the unit tests" OFF)
option(GRAPHSHARD_UNITY "Compile each folder as one unit, for a build that is made once" ON)
if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The type of build")
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "The flags of a release build")
endif()
include(cmake/dependencies.cmake)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra)
# One set of objects, and one precompiled header, serves the command and the Python module.
add_compile_options(-fPIC -fvisibility=hidden -fvisibility-inlines-hidden)
# ccache can reuse a precompiled header only if it holds no timestamp.
add_compile_options("$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.cc)
list(FILTER library_sources EXCLUDE REGEX "/src/(cli|worker|worker/preload)/[^/]*$")
add_library(graphshard STATIC ${library_sources})
add_library(graphshard::graphshard ALIAS graphshard)
target_include_directories(graphshard PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_compile_features(graphshard INTERFACE cxx_std_17)

# What code that includes the headers under src/ needs.
add_library(graphshard_internals INTERFACE)
target_include_directories(graphshard_internals INTERFACE src)
target_include_directories(graphshard_internals SYSTEM INTERFACE ${PROTOZERO_INCLUDE_DIR})
set(libraries absl::flat_hash_map absl::flat_hash_set absl::inlined_vector absl::strings fmt::fmt
  protobuf::libprotobuf ZLIB::ZLIB)
target_link_libraries(graphshard_internals INTERFACE
  ${libraries} nlohmann_json::nlohmann_json ${FARMHASH_LIBRARY})
target_link_libraries(graphshard PRIVATE $<BUILD_INTERFACE:graphshard_internals> ${libraries})
target_precompile_headers(graphshard PRIVATE src/support/precompiled.h)

# Compiles a data file into `target` as the string_view `name`.
function(embed target name input)
  set(output "${CMAKE_CURRENT_BINARY_DIR}/embedded/${name}.cc")
  add_custom_command(OUTPUT "${output}" DEPENDS "${input}" cmake/embed.cmake
    COMMAND ${CMAKE_COMMAND} "-DINPUT=${input}" "-DOUTPUT=${output}" -DNAME=${name}
            -P "${CMAKE_CURRENT_SOURCE_DIR}/cmake/embed.cmake")
  target_sources(${target} PRIVATE "${output}")
endfunction()
embed(graphshard kTensorflowOps "${CMAKE_CURRENT_SOURCE_DIR}/src/ir/tensorflow_ops.txt")
embed(graphshard kTensorflowKernels "${CMAKE_CURRENT_SOURCE_DIR}/src/ops/tensorflow_kernels.txt")

# Embeds files of the report's page, joined in the order given.
function(embed_page name)
  list(TRANSFORM ARGN PREPEND "${CMAKE_CURRENT_SOURCE_DIR}/src/report/page/" OUTPUT_VARIABLE files)
  set(joined "${CMAKE_CURRENT_BINARY_DIR}/${name}.txt")
  add_custom_command(OUTPUT "${joined}" DEPENDS ${files}
    COMMAND ${CMAKE_COMMAND} -E cat ${files} > "${joined}")
  embed(graphshard ${name} "${joined}")
endfunction()
embed_page(kReportPage page.html)
embed_page(kReportStyle page.css sections.css step.css)
embed_page(kReportScript
  basics.js overview.js variables.js memory.js collectives.js step.js tensors.js explain.js
  main.js)

set(schema "${CMAKE_CURRENT_BINARY_DIR}/model_schema.desc")
add_custom_command(OUTPUT "${schema}" DEPENDS src/model/model_schema.proto
  COMMAND protobuf::protoc --include_imports "--descriptor_set_out=${schema}"
          "-I${CMAKE_CURRENT_SOURCE_DIR}/src/model" "-I${Protobuf_INCLUDE_DIR}" model_schema.proto)
embed(graphshard kModelSchema "${schema}")

# The command carries the Python package, so that `verify` works wherever it is copied.
file(GLOB_RECURSE python_sources CONFIGURE_DEPENDS
  python/graphshard/*.py python/graphshard/*.h python/graphshard/*.cc)
set(python_archive "${CMAKE_CURRENT_BINARY_DIR}/python_package.zip")
add_custom_command(OUTPUT "${python_archive}" DEPENDS ${python_sources}
  WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/python"
  COMMAND ${CMAKE_COMMAND} -E tar cf "${python_archive}" --format=zip --mtime=2000-01-01
          ${python_sources})

# It also carries the library that puts a worker's TensorFlow behind the gate. That goes into a
# Python without sanitizers, and needs only libc.
add_library(graphshard_socket_hooks MODULE src/worker/preload/socket_hooks.cc)
target_include_directories(graphshard_socket_hooks PRIVATE src)
target_compile_options(graphshard_socket_hooks PRIVATE -fno-sanitize=all -fno-exceptions)
target_link_options(graphshard_socket_hooks PRIVATE -fno-sanitize=all LINKER:--as-needed)
target_link_libraries(graphshard_socket_hooks PRIVATE ${CMAKE_DL_LIBS})
set(socket_hooks "${CMAKE_CURRENT_BINARY_DIR}/socket_hooks.so")
add_custom_command(OUTPUT "${socket_hooks}" DEPENDS graphshard_socket_hooks
  COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:graphshard_socket_hooks> "${socket_hooks}")

file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.cc src/worker/*.cc)
add_executable(graphshard_cli ${cli_sources})
embed(graphshard_cli kPythonPackage "${python_archive}")
embed(graphshard_cli kSocketHooks "${socket_hooks}")
set_target_properties(graphshard_cli PROPERTIES OUTPUT_NAME graphshard)
target_link_libraries(graphshard_cli PRIVATE graphshard)
if(GRAPHSHARD_STATIC)
  include(cmake/static_command.cmake)
endif()
target_link_libraries(graphshard_cli PRIVATE graphshard_internals CLI11::CLI11 OpenSSL::SSL)
target_precompile_headers(graphshard_cli REUSE_FROM graphshard)
set_source_files_properties(src/cli/command_line.cc PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_DEFINITIONS GRAPHSHARD_VERSION="${PROJECT_VERSION}")

if(GRAPHSHARD_UNITY)
  set_target_properties(graphshard graphshard_cli PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  foreach(source IN LISTS library_sources cli_sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder)
    string(MAKE_C_IDENTIFIER "${folder}" group)
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${group})
  endforeach()
endif()

if(GRAPHSHARD_PYTHON_MODULE)
  include(cmake/python_module.cmake)
endif()

include(cmake/install.cmake)

if(GRAPHSHARD_TESTS)
  enable_testing()
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/unit/*.cc)
  add_executable(graphshard_tests ${test_sources})
  target_include_directories(graphshard_tests PRIVATE tests/unit)
  target_link_libraries(graphshard_tests PRIVATE
    graphshard graphshard_internals GTest::gmock GTest::gtest_main)
  target_precompile_headers(graphshard_tests REUSE_FROM graphshard)
  # Tests need no optimising, but -O0 would not match the precompiled header.
  target_compile_options(graphshard_tests PRIVATE $<$<CONFIG:Release>:-O1>)
  add_test(NAME unit COMMAND graphshard_tests)

  # It links only under the preset `sanitized`; in others, it is there for clang-tidy.
  file(GLOB fuzz_sources CONFIGURE_DEPENDS tests/fuzz/*.cc)
  add_executable(graphshard_fuzz EXCLUDE_FROM_ALL ${fuzz_sources})
  target_link_libraries(graphshard_fuzz PRIVATE graphshard graphshard_internals -fsanitize=fuzzer)
  target_precompile_headers(graphshard_fuzz REUSE_FROM graphshard)
endif()
