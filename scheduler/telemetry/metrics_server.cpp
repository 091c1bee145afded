#include "scheduler/telemetry/metrics_server.h"

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>
#include <csignal>
#include <deque>
#include <thread>

namespace paceline::report {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using boost::system::error_code;

struct MetricsServer::Loop {
  // Only its pending read or write keeps it alive.
  struct Client {
    explicit Client(asio::ip::tcp::socket accepted) : socket(std::move(accepted)) {}

    asio::ip::tcp::socket socket;
    asio::steady_timer deadline{socket.get_executor()};
    boost::beast::flat_buffer input;
    http::request_parser<http::empty_body> request;
    http::response<http::string_body> response;
    std::string surplus;
  };

  static void hang_up(const std::weak_ptr<Client>& weak) {
    error_code ignored;
    if (const auto client = weak.lock()) client->socket.close(ignored);
  }

  void accept() {
    acceptor.async_accept([this](const error_code& error, asio::ip::tcp::socket socket) {
      // Short of descriptors, the next try would fail at once too.
      pause.expires_after(std::chrono::milliseconds(error ? 250 : 0));
      pause.async_wait([this](const error_code&) { accept(); });
      if (!error) read(std::make_shared<Client>(std::move(socket)));
    });
  }

  void read(const std::shared_ptr<Client>& client) {
    std::erase_if(clients, [](const auto& other) { return other.expired(); });
    if (clients.size() >= kMostClients) hang_up(clients[clients.size() - kMostClients]);
    client->deadline.expires_after(std::chrono::ceil<std::chrono::milliseconds>(timeout));
    client->deadline.async_wait(
        [weak = clients.emplace_back(client)](const error_code&) { hang_up(weak); });
    client->request.header_limit(kLongestRequest);
    http::async_read_header(
        client->socket, client->input, client->request,
        [this, client](const error_code& error, std::size_t) { answer(client, error); });
  }

  std::pair<http::status, std::string> reply_to(const http::request_header<>& request,
                                                const error_code& error) const {
    if (error == http::error::header_limit) {
      return {http::status::request_header_fields_too_large, "The request is too long.\n"};
    }
    if (error) return {http::status::bad_request, "This is not an HTTP request.\n"};
    if (request.method() != http::verb::get && request.method() != http::verb::head) {
      return {http::status::method_not_allowed, "Use GET.\n"};
    }
    if (request.target().substr(0, request.target().find('?')) != "/metrics") {
      return {http::status::not_found, "Paceline's metrics are at /metrics.\n"};
    }
    return {http::status::ok, page()};
  }

  void answer(const std::shared_ptr<Client>& client, const error_code& error) const {
    auto [status, body] = reply_to(client->request.get(), error);
    http::response<http::string_body>& response = client->response;
    response.result(status);
    response.set(http::field::content_type, "text/plain; version=0.0.4; charset=utf-8");
    response.set(http::field::allow, "GET, HEAD");
    response.keep_alive(false);
    response.content_length(body.size());
    if (client->request.get().method() != http::verb::head) response.body() = std::move(body);
    http::async_write(client->socket, response, [client](error_code ignored, std::size_t) {
      // Closing with input unread would reset the connection, and could lose the answer.
      client->socket.shutdown(asio::socket_base::shutdown_send, ignored);
      asio::async_read(client->socket, asio::dynamic_buffer(client->surplus, 8 * kLongestRequest),
                       [client](const error_code&, std::size_t) {});
    });
  }

  void run() {
    while (!io.stopped()) {
      try {
        io.run();
      } catch (const std::bad_alloc&) {  // which costs one client its answer
      }
    }
  }

  std::function<std::string()> page;
  Seconds timeout;
  asio::io_context io;
  asio::ip::tcp::acceptor acceptor{io};
  asio::steady_timer pause{io};
  std::deque<std::weak_ptr<Client>> clients;  // oldest first
  std::jthread thread;
};

MetricsServer::MetricsServer(const Endpoint& endpoint, std::function<std::string()> page,
                             Seconds timeout)
    : loop_(new Loop{std::move(page), timeout}) {
  FileDescriptor listener = listen_on(endpoint);
  endpoint_ = bound_endpoint(listener);
  // Accepting does not depend on the family that is named here.
  loop_->acceptor.assign(asio::ip::tcp::v4(), listener.release());
  loop_->accept();
  // The program's signals must never be delivered there, whenever it comes to block them itself.
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  const auto restore = [](sigset_t* mask) { ::pthread_sigmask(SIG_SETMASK, mask, nullptr); };
  const std::unique_ptr<sigset_t, decltype(restore)> restorer(&before);
  loop_->thread = std::jthread(&Loop::run, loop_.get());
}

MetricsServer::~MetricsServer() { loop_->io.stop(); }

}  // namespace paceline::report
