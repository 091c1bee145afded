#include "server/rows/kept_records.h"

#include "common/base/error.h"

namespace paceline {

KeptRecords::KeptRecords(PartitionRange partitions, std::uint32_t version, std::size_t body_words)
    : first_partition_(partitions.first),
      version_(version),
      words_(Record::kHeadWords + body_words),
      partitions_(partitions.end - partitions.first) {}

KeptRecords::Copies& KeptRecords::copies_of(std::uint32_t partition) {
  std::unique_ptr<Copies>& copies = partitions_.at(partition - first_partition_);
  if (!copies) copies = std::make_unique<Copies>();
  return *copies;
}

void KeptRecords::keep(Record record) {
  if (record.stamp() > version_) return;
  Copies& copies = copies_of(partition_of(record.id()));
  if (copies.closed) return;
  const std::size_t before = copies.words.capacity();
  copies.words.insert(copies.words.end(), record.words(), record.words() + words_);
  if (const std::size_t more = copies.words.capacity() - before) bytes_ += more * sizeof(float);
}

bool KeptRecords::is_closed(std::uint32_t partition) const {
  const std::unique_ptr<Copies>& copies = partitions_.at(partition - first_partition_);
  return copies && copies->closed;
}

void KeptRecords::close(std::uint32_t partition) { copies_of(partition).closed = true; }

void KeptRecords::release(std::uint32_t partition) {
  Copies& copies = copies_of(partition);
  bytes_ -= copies.words.capacity() * sizeof(float);
  copies = {.closed = true, .released = true};
}

std::vector<Record> KeptRecords::list(std::uint32_t partition, std::uint64_t since) const {
  std::vector<Record> records;
  const std::unique_ptr<Copies>& copies = partitions_.at(partition - first_partition_);
  if (!copies) return records;
  invariant(!copies->released, "a snapshot's partition is not read after its release");
  for (std::size_t word = 0; word < copies->words.size(); word += words_) {
    const Record record(&copies->words[word]);
    if (record.stamp() > since) records.push_back(record);
  }
  return records;
}

}  // namespace paceline
