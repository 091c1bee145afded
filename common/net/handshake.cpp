#include "common/net/handshake.h"

#include <array>
#include <set>
#include <thread>
#include <vector>
#include <zmq.hpp>

#include "common/base/wakeup.h"
#include "common/program/console.h"
#include "common/program/secret.h"

namespace paceline {
namespace {

constexpr std::size_t kNonceBytes = 16;

// The frames of a ZAP request, as ZeroMQ's RFC 27 has them.
enum Field : std::uint8_t { kRequestId = 1, kMechanism = 5, kCredentials };

// Two ends that disagree about encryption do not get past the handshake.
Digest ticket(const Protection& protection, const std::string& nonce) {
  return keyed_digest(protection.secret,
                      fmt::format("{} ticket for {}: {}", protection.encrypted ? "sealed" : "clear",
                                  protection.listener, nonce));
}

}  // namespace

void offer_proof(zmq::socket_t& socket, const Protection& protection) {
  if (protection.secret.empty()) {
    socket.set(zmq::sockopt::plain_username, zmq::const_buffer());  // back to no mechanism
  } else {
    const std::string nonce = random_bytes(kNonceBytes);
    const Digest proof = ticket(protection, nonce);
    socket.set(zmq::sockopt::plain_username, zmq::buffer(nonce));
    socket.set(zmq::sockopt::plain_password, zmq::buffer(proof));
  }
}

class ZapHandler::State {
 public:
  State(zmq::context_t& context, const Protection& protection)
      : protection_(protection), questions_(context, zmq::socket_type::rep) {
    questions_.set(zmq::sockopt::linger, 0);
    questions_.bind("inproc://zeromq.zap.01");
    thread_ = std::thread([this] { run(); });
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    closing_.signal();
    thread_.join();
  }

 private:
  void run() {
    std::array<zmq::pollitem_t, 2> items{
        {{questions_.handle(), 0, ZMQ_POLLIN, 0}, {nullptr, closing_.fd(), ZMQ_POLLIN, 0}}};
    while (items[1].revents == 0) {
      ::zmq_poll(items.data(), items.size(), -1);
      try {
        if (items[0].revents != 0) answer();
      } catch (const zmq::error_t& error) {
        warn(fmt::format("cannot answer a handshake: {}", error.what()));
      }
    }
  }

  void answer() {
    std::vector<std::string> request;
    for (zmq::message_t frame; request.empty() || frame.more();) {
      if (!questions_.recv(frame, zmq::recv_flags::dontwait)) return;
      request.push_back(frame.to_string());
    }
    const char* status = admits(request) ? "200" : "400";
    request.resize(kCredentials);
    for (const std::string& frame :
         std::array<std::string, 5>{"1.0", request[kRequestId], status}) {
      questions_.send(zmq::buffer(frame), zmq::send_flags::sndmore);
    }
    questions_.send(zmq::message_t(), zmq::send_flags::none);
  }

  bool admits(const std::vector<std::string>& request) {
    // A ticket can be overheard, so it is good only once.
    return request.size() == kCredentials + 2 && request[kMechanism] == "PLAIN" &&
           request[kCredentials].size() == kNonceBytes &&
           same_digest(ticket(protection_, request[kCredentials]), request.back()) &&
           spent_.insert(request[kCredentials]).second;
  }

  Protection protection_;
  std::set<std::string> spent_;
  zmq::socket_t questions_;
  Wakeup closing_;
  std::thread thread_;
};

ZapHandler::ZapHandler(zmq::context_t& context, zmq::socket_t& socket, const Protection& protection)
    : state_(std::make_unique<State>(context, protection)) {
  socket.set(zmq::sockopt::zap_domain, "paceline");
  socket.set(zmq::sockopt::plain_server, true);
}

ZapHandler::~ZapHandler() = default;

}  // namespace paceline
