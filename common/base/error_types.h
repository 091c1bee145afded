#pragma once

#include <stdexcept>

namespace paceline {

// A failure that the user can act on. The text names the cause; further lines are advice.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A wrong command line.
class UsageError : public Error {
 public:
  using Error::Error;
};

// The job was stopped because of another member. The text is that member's cause.
class JobStopped : public Error {
 public:
  using Error::Error;
};

// The job ended well before this worker could enter it, which is no failure of the worker's.
class JobOver : public Error {
 public:
  using Error::Error;
};

// A broadcast's root was lost, in a job that goes on without it.
class RootLost : public Error {
 public:
  using Error::Error;
};

}  // namespace paceline
