#include "launcher/hosts/placement.h"

#include <algorithm>

#include "common/base/error.h"
#include "common/base/units.h"
#include "common/program/member_config.h"

namespace paceline {

std::string Post::members() const {
  constexpr std::size_t kMostListed = 4;
  std::vector<std::string> parts;
  for (const auto& [role, ranks] : {std::pair{"server", &servers}, {"worker", &workers}}) {
    const std::size_t listed = std::min(ranks->size(), kMostListed);
    for (std::size_t i = 0; i < listed; ++i)
      parts.push_back(fmt::format("{} {}", role, (*ranks)[i]));
    if (ranks->size() > listed)
      parts.push_back(format_count(ranks->size() - listed, fmt::format("more {}", role)));
  }
  return format_list(parts);
}

std::vector<Post> place(const HostList& list, int workers, int servers) {
  std::vector<Post> posts;
  for (const Host& host : list.hosts) posts.push_back({host});
  std::size_t turn = 0;
  const auto next = [&]() -> Post& { return posts[list.entries[turn++ % list.entries.size()]]; };
  const auto has_room = [](const Post& post) {
    return post.host.slots == 0 || std::ssize(post.workers) < post.host.slots;
  };
  for (int rank = 0; rank < servers; ++rank) next().servers.push_back(rank);
  for (int rank = 0; rank < workers; ++rank) {
    Post* post = &next();
    if (!has_room(*post) && std::ranges::any_of(posts, has_room)) {
      while (!has_room(*post)) post = &next();
    }
    post->workers.push_back(rank);
  }
  std::erase_if(posts,
                [](const Post& post) { return post.servers.empty() && post.workers.empty(); });
  for (int rank = 0; servers == 0 && rank < std::min<int>(std::ssize(posts), kMaxServers); ++rank) {
    posts[rank].servers.push_back(rank);
  }
  return posts;
}

std::vector<Post> leave_out(const std::vector<Post>& posts, std::span<const std::size_t> lost,
                            std::vector<Host>& spares) {
  std::vector<Post> left;
  for (std::size_t index = 0; index < posts.size(); ++index) {
    Post post = posts[index];
    if (std::ranges::find(lost, index) != lost.end()) {
      const auto spare = std::ranges::find_if(spares, [&](const Host& host) {
        return host.slots == 0 || host.slots >= std::ssize(post.workers);
      });
      if (spare == spares.end()) continue;
      post.host = *spare;
      spares.erase(spare);
    }
    left.push_back(post);
  }
  for (const auto role : {&Post::servers, &Post::workers}) {
    std::vector<int*> ranks;
    for (Post& post : left) {
      for (int& rank : post.*role) ranks.push_back(&rank);
    }
    std::ranges::sort(ranks, {}, [](const int* rank) { return *rank; });
    for (std::size_t next = 0; next < ranks.size(); ++next) *ranks[next] = static_cast<int>(next);
    if (ranks.empty() && role == &Post::servers && !left.empty()) left.front().servers = {0};
  }
  return left;
}

}  // namespace paceline
