#include "launcher/process/event_loop.h"

#include <array>
#include <csignal>
#include <string>
#include <utility>

#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/signal_set.hpp>

#include "common/program/program.h"

namespace paceline {

namespace asio = boost::asio;
using boost::system::error_code;
using PipeStream = asio::posix::stream_descriptor;

struct EventLoop::State {
  asio::io_context io;
  asio::signal_set signals{io};
  AwakeClock clock;
  Seconds now{0};

  std::function<void(int)> on_signal;

  void await_signal() {
    signals.async_wait([this](const error_code& cancelled, int number) {
      if (cancelled) return;
      await_signal();
      on_signal(number);
    });
  }
};

EventLoop::EventLoop(const std::vector<int>& signals) : state_(std::make_unique<State>()) {
  sigset_t wanted;
  sigemptyset(&wanted);
  for (const int number : signals) {
    if (number == SIGHUP && under_nohup()) continue;
    state_->signals.add(number);
    sigaddset(&wanted, number);
  }
  // A mask is inherited, and some launchers leave one behind.
  ::pthread_sigmask(SIG_UNBLOCK, &wanted, nullptr);
  state_->await_signal();
}

EventLoop::~EventLoop() = default;

void EventLoop::run(const std::function<void(int)>& on_signal, const std::function<bool()>& turn) {
  state_->on_signal = on_signal;
  state_->now = state_->clock.advance(Clock::now());
  while (turn()) {
    state_->io.run_one_for(std::chrono::milliseconds(100));
    state_->now = state_->clock.advance(Clock::now());
  }
}

Seconds EventLoop::now() const { return state_->now; }

// Pending waits share the state, so a reader or a writer may go at any time.
struct PipeReader::State : std::enable_shared_from_this<State> {
  State(asio::io_context& io, FileDescriptor file, Handler given)
      : pipe(io, file.release()), handler(std::move(given)) {
    pipe.non_blocking(true);
  }

  // Returns whether there may be more.
  bool read() {
    std::array<char, std::size_t{64} << 10> bytes;
    error_code error;
    const std::size_t size = pipe.read_some(asio::buffer(bytes), error);
    if (error && error != asio::error::would_block) close();
    if (size > 0) handler({bytes.data(), size});
    return size > 0;
  }

  void listen() {
    if (paused || !pipe.is_open() || std::exchange(listening, true)) return;
    pipe.async_wait(PipeStream::wait_read, [self = shared_from_this()](const error_code& /*any*/) {
      self->listening = false;
      if (self->pipe.is_open()) self->read();
      self->listen();
    });
  }

  void close() {
    error_code ignored;
    pipe.close(ignored);
  }

  PipeStream pipe;
  Handler handler;
  bool paused = false;
  bool listening = false;
};

PipeReader::PipeReader(EventLoop& loop, FileDescriptor pipe, Handler handler)
    : state_(std::make_shared<State>(loop.state_->io, std::move(pipe), std::move(handler))) {
  state_->listen();
}

PipeReader::~PipeReader() { state_->close(); }

void PipeReader::set_paused(bool paused) {
  state_->paused = paused;
  state_->listen();
}

void PipeReader::drain() {
  constexpr int kMostReads = 32;
  for (int reads = 0; reads < kMostReads && !ended() && state_->read();) ++reads;
  state_->close();
}

bool PipeReader::ended() const { return !state_->pipe.is_open(); }

struct PipeWriter::State : std::enable_shared_from_this<State> {
  State(asio::io_context& io, FileDescriptor file) : pipe(io, file.release()) {
    pipe.non_blocking(true);
  }

  void flush() {
    error_code error;
    while (!error && done < queue.size())
      done += pipe.write_some(asio::buffer(queue) + done, error);
    if (error != asio::error::would_block) done = queue.size();
    if (done >= queue.size() / 2) queue.erase(0, std::exchange(done, 0));
    if (queue.empty() || std::exchange(waiting, true)) return;
    pipe.async_wait(PipeStream::wait_write, [self = shared_from_this()](const error_code& /*any*/) {
      self->waiting = false;
      self->flush();
    });
  }

  PipeStream pipe;
  std::string queue;
  std::size_t done = 0;
  bool waiting = false;
};

PipeWriter::PipeWriter(EventLoop& loop, FileDescriptor pipe)
    : state_(std::make_shared<State>(loop.state_->io, std::move(pipe))) {}

PipeWriter::~PipeWriter() {
  error_code ignored;
  state_->pipe.close(ignored);
}

void PipeWriter::write(std::string_view bytes) {
  state_->queue += bytes;
  state_->flush();
}

int PipeWriter::fd() const { return state_->pipe.native_handle(); }

std::size_t PipeWriter::unwritten() const { return state_->queue.size() - state_->done; }

}  // namespace paceline
