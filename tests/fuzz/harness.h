// What libFuzzer's targets share. Each target takes any bytes, and aborts at a fault.
#pragma once

#include <cstddef>
#include <functional>
#include <random>
#include <string>
#include <string_view>
#include <utility>

namespace graphshard {

void fuzz_wire(std::string_view bytes);
void fuzz_text_form(std::string_view text);
void fuzz_meshes(std::string_view text);
void fuzz_layouts(std::string_view text);
void fuzz_op_descriptions(std::string_view text);

// Changes one field of a protobuf message, at any depth, and mends the lengths around it.
std::string mutate_message(std::string_view message, std::minstd_rand& random);
// libFuzzer's own mutation, which adds a few bytes at most.
std::string mutate_bytes(std::string_view bytes);

void require(bool holds, std::string_view what);
void require_same(std::string_view want, std::string_view got, std::string_view what);

// False if `action` refuses its input as a command would report it. An internal error, or any other
// exception, is a fault.
bool accepts(const std::function<void()>& action);

// The path of a file with these bytes, until the next call.
std::string as_file(std::string_view bytes);

// The first line, and all that follows it.
std::pair<std::string_view, std::string_view> split_first_line(std::string_view text);

}  // namespace graphshard
