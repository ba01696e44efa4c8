#pragma once

#include <stdexcept>

namespace graphshard {

// A model, file or plan that cannot be handled. The message names the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Options that make no sense, whatever the model.
class UsageError : public Error {
 public:
  using Error::Error;
};

}  // namespace graphshard
