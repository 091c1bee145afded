#include "python/native/waiting.h"

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <exception>
#include <thread>

namespace paceline::python {
namespace {

// Before 3.14, an interpreter that is shutting down ends a daemon thread here by unwinding it,
// which would release Python objects without the GIL.
void take_gil(PyThreadState* state) {
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    for (;;) ::pause();
  }
}

}  // namespace

void without_gil(const std::function<void()>& work) {
  PyThreadState* state = PyEval_SaveThread();
  std::exception_ptr failure;
  try {
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  take_gil(state);
  if (failure) std::rethrow_exception(failure);
}

void with_gil(const std::function<void()>& work) {
  take_gil(PyGILState_GetThisThreadState());
  try {
    work();
  } catch (const std::exception&) {
    PyEval_SaveThread();
    throw;
  }
  PyEval_SaveThread();
}

bool await(const std::function<bool(Seconds)>& ready, Seconds limit) {
  constexpr Seconds kBetweenSignals{0.05};
  const Time end = Clock::now() + limit;
  for (bool done = false;;) {
    const Seconds left = std::max(end - Clock::now(), Seconds(0));
    without_gil([&] { done = ready(std::min(left, kBetweenSignals)); });
    if (done || left <= kBetweenSignals) return done;
    if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
  }
}

void start_thread(std::function<void()> body) {
  std::thread([body = std::move(body)] {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigdelset(&blocked, fault);
    ::pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
    body();
  }).detach();
}

}  // namespace paceline::python
