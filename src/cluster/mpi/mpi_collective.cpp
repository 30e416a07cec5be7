#include <mpi.h>

#include <array>
#include <utility>

#include "core/collective.h"
#include "octile/error.h"

namespace octile {
namespace {

void check(int code) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw Error(Error::Kind::Machine,
              "MPI failed: " + std::string(text.data()) + ". Look for the first error among the other processes.");
}

int count_of(std::size_t size) {
  if (std::in_range<int>(size)) return static_cast<int>(size);
  throw Error(Error::Kind::Machine, "Cannot send over 2 GB in one MPI message. Start fewer processes.");
}

class MpiCollective final : public Collective {
 public:
  MpiCollective() {
    int provided = 0;
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided));
    check(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
    check(MPI_Comm_rank(MPI_COMM_WORLD, &rank_));
    check(MPI_Comm_size(MPI_COMM_WORLD, &size_));
  }
  MpiCollective(const MpiCollective&) = delete;
  MpiCollective& operator=(const MpiCollective&) = delete;
  ~MpiCollective() override { MPI_Finalize(); }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  /// One broadcast for each rank, so that only each part has to stay under MPI's limit, and not their sum.
  std::vector<std::string> all_gather(std::string_view bytes) override {
    const int own = count_of(bytes.size());
    std::vector<int> counts(size_);
    check(MPI_Allgather(&own, 1, MPI_INT, counts.data(), 1, MPI_INT, MPI_COMM_WORLD));
    std::vector<std::string> parts(size_);
    parts[rank_] = bytes;
    for (int rank = 0; rank < size_; ++rank) {
      parts[rank].resize(counts[rank]);
      check(MPI_Bcast(parts[rank].data(), counts[rank], MPI_BYTE, rank, MPI_COMM_WORLD));
    }
    return parts;
  }

  /// Not MPI_Allreduce, which may add in another order on each rank.
  void sum(std::span<float> values) override {
    const int count = count_of(values.size());
    const void* own = rank_ == 0 ? MPI_IN_PLACE : values.data();
    check(MPI_Reduce(own, rank_ == 0 ? values.data() : nullptr, count, MPI_FLOAT, MPI_SUM, 0, MPI_COMM_WORLD));
    check(MPI_Bcast(values.data(), count, MPI_FLOAT, 0, MPI_COMM_WORLD));
  }

  void abort(int status) noexcept override { MPI_Abort(MPI_COMM_WORLD, status); }

 private:
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace
}  // namespace octile

extern "C" octile::Collective* octile_join_mpi() { return new octile::MpiCollective(); }
