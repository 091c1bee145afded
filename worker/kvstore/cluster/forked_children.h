#pragma once

// What a child that is forked without exec, such as a loader's worker, may keep of a job.

#include <cstddef>
#include <memory>
#include <span>

#include "common/base/file_descriptor.h"
#include "common/net/endpoint.h"

namespace paceline {

// A rule for children, which holds while this lives.
using ForkRule = std::shared_ptr<const void>;

// Children get no connection to `peer`. Their copies would keep it open after this process has
// died, and so hide that from the peer.
[[nodiscard]] ForkRule withhold_connections(const Endpoint& peer);

// `pages` are a shared mapping of the whole of `file`. Children can read them, at no cost, but what
// they write stays their own.
[[nodiscard]] ForkRule privatise_in_children(std::span<std::byte> pages, FileDescriptor file);

}  // namespace paceline
