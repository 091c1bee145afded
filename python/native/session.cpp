#include "python/native/session.h"

#include <unistd.h>

#include <algorithm>
#include <iterator>

#include "common/base/error.h"
#include "python/native/process_exit.h"
#include "worker/kvstore/staging/tensor_checks.h"

namespace paceline::python {
namespace {

// Calls `use(offset, piece)` without the GIL, at least once.
template <typename Use>
void in_pieces(std::span<std::byte> bytes, Use use) {
  constexpr std::size_t kPieceBytes = std::size_t{64} << 20;
  for (std::size_t start = 0; start == 0 || start < bytes.size(); start += kPieceBytes) {
    const auto piece = bytes.subspan(start, std::min(kPieceBytes, bytes.size() - start));
    without_gil([&] { use(start, piece); });
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }
}

}  // namespace

bool SessionTicket::wait() const {
  session->wait(ticket);
  return ticket.overflowed();
}

std::shared_ptr<Session> Session::open(StoreConfig config) {
  const bool in_job = !config.member.scheduler_host.empty();
  auto opened = start([in_job, config = std::move(config)] {
    auto store = std::make_shared<KVStore>(config);
    if (in_job) close_at_exit(store);
    return store;
  });
  try {
    await(opened);
  } catch (const py::error_already_set&) {
    if (in_job) abort_job("interrupted while it waited for the job to start");
    throw;
  }
  auto session = std::make_shared<Session>(opened.get());
  static auto& of_jobs = *new std::vector<std::shared_ptr<Session>>;
  if (in_job) of_jobs.push_back(session);
  return session;
}

Session::Session(std::shared_ptr<KVStore> store) : store_(std::move(store)), process_(::getpid()) {}

Session::~Session() {
  // The store's threads do not exist in a child, so it cannot be stopped there.
  if (in_child()) {
    static auto& inherited = *new std::vector<std::shared_ptr<KVStore>>;
    inherited.push_back(store_);
    return;
  }
  // Outputs are still due, and the tensors must outlive their use.
  without_gil([&] {
    try {
      for (const WholeStep& step : open_steps_) store_->commit(step, {.discards = true});
    } catch (const std::exception&) {
      // The store is closed or has failed, which has ended every step.
    }
    for (const Held& held : held_) {
      while (!held.ticket.done(Seconds(1))) continue;
    }
    store_.reset();
  });
}

bool Session::in_child() const { return ::getpid() != process_; }

KVStore& Session::store() const {
  if (in_child()) {
    fail(
        "this store belongs to process {}, and cannot be used in its forked child.\n  Call it from "
        "the training loop, not from a DataLoader's worker or a multiprocessing.Process.",
        process_);
  }
  return *store_;
}

// A forked child is refused before it touches a tensor.
std::unique_ptr<Arguments> Session::new_arguments() const {
  store();
  return std::make_unique<Arguments>();
}

void Session::declare(std::vector<KeyInit> keys, std::unique_ptr<Arguments> arguments) {
  for (const KeyInit& key : keys) skips_overflow_ |= key.optimizer && key.optimizer->skips_overflow;
  try {
    run([keys = std::move(keys)](KVStore& store) { store.init(keys); }, "init");
  } catch (const py::error_already_set&) {
    // The call goes on, and no ticket tells for how long.
    static auto& abandoned = *new std::vector<std::unique_ptr<Arguments>>;
    abandoned.push_back(std::move(arguments));
    throw;
  }
}

void Session::init(const py::iterable& keys) {
  auto arguments = new_arguments();
  std::vector<KeyInit> inits = arguments->read_inits(keys);
  declare(std::move(inits), std::move(arguments));
}

void Session::broadcast(const py::iterable& keys, const py::iterable& pulls, int priority) {
  auto values = new_arguments();
  auto outputs = new_arguments();
  std::vector<KeyInit> inits = values->read_inits(keys);
  std::vector<Pull> bucket = outputs->read_pulls(pulls);
  invariant(inits.size() == bucket.size(), "a broadcast has outputs for each key");
  for (std::size_t i = 0; i < inits.size(); ++i) {
    check_tensors<MutableTensorView>(inits[i].key.name(), inits[i].value.count, bucket[i].outputs);
  }
  std::erase_if(bucket, [](const Pull& pull) { return pull.outputs.empty(); });
  declare(std::move(inits), std::move(values));
  const auto pull_all = [&](auto all) { return store_->pull_bucket(std::move(all), priority); };
  submit(std::move(bucket), std::move(outputs), pull_all).wait();
  // Without rounds, a fast worker's push could come before a slow one's pull.
  if (store_->type().async) run([](KVStore& store) { store.barrier(); }, "broadcast");
}

// The store would wait for that itself, but would not run signal handlers.
void Session::await_room(const std::string& key) {
  for (;;) {
    const auto found = unfinished_.find(key);
    if (found == unfinished_.end()) return;
    std::deque<Ticket>& tickets = found->second;
    while (!tickets.empty() && tickets.front().has_ended()) tickets.pop_front();
    if (tickets.size() < kMostCallsPerKey) return;
    wait(Ticket(tickets.front()));
  }
}

template <typename Bucket, typename Submit>
SessionTicket Session::submit(Bucket bucket, std::unique_ptr<Arguments> arguments, Submit call) {
  std::vector<std::string> keys;
  for (const auto& item : bucket) keys.push_back(item.key.name());
  for (const std::string& key : keys) await_room(key);
  Ticket ticket;
  without_gil([&] { ticket = call(std::move(bucket)); });
  for (const std::string& key : keys) unfinished_[key].push_back(ticket);
  return hold(std::move(ticket), std::move(arguments));
}

SessionTicket Session::hold(Ticket ticket, std::unique_ptr<Arguments> arguments) {
  held_.push_back({ticket, std::move(arguments)});
  if (held_.size() > 2 * held_after_release_) release_finished();
  return {shared_from_this(), std::move(ticket)};
}

SessionTicket Session::push(const py::iterable& pushes, bool copies) {
  auto arguments = new_arguments();
  std::vector<PushPull> bucket = arguments->read_pushes(pushes, copies);
  const std::optional<WholeStep> step =
      bucket.empty() ? std::nullopt : bucket.front().options.whole_step;
  SessionTicket pushed = submit(std::move(bucket), std::move(arguments),
                                [&](auto all) { return store_->pushpull(std::move(all)); });
  if (step && !step->committed() && std::ranges::count(open_steps_, *step) == 0) {
    open_steps_.push_back(*step);
  }
  return pushed;
}

SessionTicket Session::commit(const WholeStep& step, const CommitOptions& options) {
  KVStore& kv = store();
  Ticket ticket;
  without_gil([&] { ticket = kv.commit(step, options); });
  std::erase(open_steps_, step);
  return {shared_from_this(), std::move(ticket)};
}

void Session::set_optimizer(py::handle optimizer) {
  const Optimizer rule = read_optimizer(optimizer);
  store().set_optimizer(rule);
  skips_overflow_ |= rule.skips_overflow;
}

void Session::push_copies(const py::iterable& pushes) {
  // With no other worker to wait for, waiting is cheaper than a copy. But it would end a step.
  const bool copies = store().num_servers() > 0 || skips_overflow_;
  const SessionTicket pushed = push(pushes, copies);
  if (!copies) pushed.wait();
}

SessionTicket Session::pull(const py::iterable& pulls, int priority) {
  auto arguments = new_arguments();
  std::vector<Pull> bucket = arguments->read_pulls(pulls);
  return submit(std::move(bucket), std::move(arguments),
                [&](auto all) { return store_->pull_bucket(std::move(all), priority); });
}

SessionTicket Session::inspect(py::handle name, const std::string& array, py::handle out) {
  auto arguments = new_arguments();
  const Key key = read_key(name);
  const MutableTensorView output = arguments->read_output(key, out);
  return submit(std::vector<Pull>{{key, {}}}, std::move(arguments),
                [&](const auto&) { return store_->inspect(key, array_named(array), output); });
}

SessionTicket Session::overwrite(py::handle name, const std::string& array, py::handle value,
                                 const std::string& rule) {
  auto arguments = new_arguments();
  const Key key = read_key(name);
  const TensorView view = arguments->read_value(key, value);
  return submit(std::vector<Pull>{{key, {}}}, std::move(arguments), [&](const auto&) {
    return store_->overwrite(key, array_named(array), view, rule_named(rule));
  });
}

SessionTicket Session::all_reduce(const py::str& name, py::handle values, const std::string& op,
                                  bool partial) {
  auto arguments = new_arguments();
  const std::string text = name;
  const AllReduceOptions options{op_named(op), partial};
  const Numbers numbers =
      arguments->read_numbers(values, fmt::format("the array for all-reduce '{}'", text));
  Ticket ticket;
  without_gil([&] {
    ticket =
        std::visit([&](auto each) { return store_->all_reduce(text, each, options); }, numbers);
  });
  return hold(std::move(ticket), std::move(arguments));
}

SessionTicket Session::broadcast_bytes(const py::str& name, py::handle buffer, int root) {
  auto arguments = new_arguments();
  const std::string text = name;
  const std::span<std::byte> bytes =
      arguments->read_bytes(buffer, fmt::format("the buffer for broadcast '{}'", text),
                            root == store_->place() ? Access::kRead : Access::kWrite);
  Ticket ticket;
  without_gil([&] { ticket = store_->broadcast_bytes(text, bytes, root); });
  return hold(std::move(ticket), std::move(arguments));
}

void Session::save_model(const py::iterable& tensors, const py::dict& tables) {
  const auto arguments = new_arguments();
  const std::vector<ModelTensor> model = arguments->read_model(tensors);
  std::vector<ModelTable> names;
  for (const auto& [prefix, table] : tables)
    names.push_back({table.cast<std::string>(), prefix.cast<std::string>()});
  without_gil([&] { store_->save_model(model, names); });
}

// Without a permit to wait for it is soon over, and a short step would feel the start of a thread.
bool Session::begin_step(std::uint64_t step) {
  if (bounds_staleness_) return run([=](KVStore& kv) { return kv.begin_step(step); }, "begin_step");
  KVStore& kv = store();
  bool begun = false;
  without_gil([&] { begun = kv.begin_step(step); });
  return begun;
}

void Session::set_max_staleness(std::uint64_t updates) {
  run([=](KVStore& kv) { kv.set_max_staleness(updates); }, "set_max_staleness");
  bounds_staleness_ = true;
}

void Session::write_state(const std::string& name, py::handle bytes) {
  const auto arguments = new_arguments();
  in_pieces(arguments->read_bytes(bytes, fmt::format("state '{}'", name), Access::kRead),
            [&](std::size_t, std::span<std::byte> piece) { store_->write_state(name, piece); });
}

void Session::read_state(const std::string& name, std::uint64_t offset, py::handle bytes) {
  const auto arguments = new_arguments();
  in_pieces(arguments->read_bytes(bytes, fmt::format("state '{}'", name), Access::kWrite),
            [&](std::size_t start, std::span<std::byte> piece) {
              store_->read_state(name, offset + start, piece);
            });
}

bool Session::wait(const Ticket& ticket, Seconds limit) {
  store();
  if (!ticket.done()) {
    if (limit <= Seconds(0)) return false;
    Activity::Waiter waiter(store_->activity());
    const auto is_done = [&](Seconds timeout) {
      const auto wait = [&] { return ticket.wait_for(timeout); };
      return limit == kForEver ? waiter.attempt(wait) : wait();
    };
    if (!await(is_done, limit)) return false;
  }
  release_finished();
  return true;
}

void Session::release_finished() {
  const auto finished = std::partition(held_.begin(), held_.end(),
                                       [](const Held& held) { return !held.ticket.has_ended(); });
  // A tensor's end may run any Python code, also calls of this session, so it comes last.
  const std::vector<Held> released(std::make_move_iterator(finished),
                                   std::make_move_iterator(held_.end()));
  held_.erase(finished, held_.end());
  held_after_release_ = held_.size();
}

void Session::wait_all() {
  run([](KVStore& store) { store.wait_all(); });
  release_finished();
}

void Session::close() {
  // A child may run its parent's clean-up, which must leave the job alone.
  if (in_child()) return;
  if (store_->num_servers() > 0) note_closed();
  run([](KVStore& store) { store.close(); }, "close");
  release_finished();
}

void Session::abort(const std::string& cause) {
  if (in_child()) return;
  await(start([shared = store_, cause] { shared->abort(cause); }), kAbortTimeout);
}

}  // namespace paceline::python
