// MPI's own errors keep its default handler, which prints them and ends the job.
#include "distributed/job.hpp"

#include <omp.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <iostream>
#include <numeric>
#include <thread>

#include "core/base/fail.hpp"

namespace norma::distributed {
namespace {

constexpr std::string_view kExit = "its exit";
/// How long a failed rank lets the others print their messages and exit, before it has them killed.
constexpr std::chrono::seconds kGrace(2);

/// The first of these variables that is set, or null.
const char* first_variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name)) return value;
  }
  return nullptr;
}

/// Each process would otherwise take itself for the only one, and all would write the same files.
void refuse_unless_launched_alone() {
  // From Open MPI, MPICH's family, and srun.
  const char* launched = first_variable({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"});
  if (launched == nullptr || std::string_view(launched) == "1") return;
  fail(
      "World: got {} processes, but MPI sees one; they need the launcher of the MPI that Norma was built with, or srun "
      "with --mpi=pmix",
      launched);
}

}  // namespace

Job& Job::get() {
  static Job* const job = new Job;
  return *job;
}

Job::Job() {
  int users_own = 0;
  MPI_Initialized(&users_own);
  if (users_own == 0) {
    if (first_variable({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"}) == nullptr) {
      refuse_unless_launched_alone();
      return;
    }
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  }
  MPI_Comm_dup(MPI_COMM_WORLD, &ranks_);
  MPI_Comm_rank(ranks_, &rank_);
  MPI_Comm_size(ranks_, &size_);
  if (size_ == 1) refuse_unless_launched_alone();
  MPI_Comm machine = MPI_COMM_NULL;
  MPI_Comm_split_type(ranks_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &machine);
  MPI_Comm_rank(machine, &local_rank_);
  share_processors(machine);
  MPI_Comm_free(&machine);
  if (users_own != 0) return;

  // Only here is the status known, and has main printed its message. A forked child is no rank.
  static const pid_t process = getpid();
  on_exit(
      [](int status, void* job) {
        if (getpid() == process) static_cast<const Job*>(job)->leave(status);
      },
      this);
}

/// By default each rank starts a thread for each processor that it may use, though other ranks may use them too.
void Job::share_processors(MPI_Comm machine) const {
  cpu_set_t own = {};
  sched_getaffinity(0, sizeof own, &own);
  int neighbours = 0;
  MPI_Comm_size(machine, &neighbours);
  std::vector<cpu_set_t> all(neighbours);
  MPI_Allgather(&own, sizeof own, MPI_BYTE, all.data(), sizeof own, MPI_BYTE, machine);
  const auto sharing = std::count_if(all.begin(), all.end(), [&](cpu_set_t other) {
    CPU_AND(&other, &other, &own);
    return CPU_COUNT(&other) > 0;
  });
  if (sharing > 1 && std::getenv("OMP_NUM_THREADS") == nullptr) {
    omp_set_num_threads(std::clamp(CPU_COUNT(&own) / static_cast<int>(sharing), 1, omp_get_max_threads()));
  }
}

std::vector<Job::Call> Job::meet(std::string_view words, int abort_status) const {
  std::vector<Call> calls(size_);
  words.copy(calls[rank_].data(), sizeof(Call) - 1);
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallgather(MPI_IN_PLACE, 0, MPI_CHAR, calls.data(), sizeof(Call), MPI_CHAR, ranks_, &request);
  const auto start = std::chrono::steady_clock::now();
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done == 0;) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (abort_status != 0 && waited > kGrace) MPI_Abort(ranks_, abort_status);
    // A long wait, as while rank 0 saves, leaves the processor to others.
    if (waited > std::chrono::milliseconds(20)) std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  return calls;
}

void Job::agree(std::string_view op, std::string_view details) const {
  if (size_ == 1) return;
  const std::vector<Call> calls = meet(fmt::format("{}{}{}", op, details.empty() ? "" : " ", details));
  for (int other = 1; other < size_; ++other) {
    if (calls[other] == calls[0]) continue;
    fail("{}: rank 0 is at {} and rank {} is at {}, but all ranks need to make the same call", op, calls[0].data(),
         other, calls[other].data());
  }
}

std::vector<std::string> Job::gather(std::string_view op, std::string_view text) const {
  if (size_ == 1) return {std::string(text)};
  agree(op);
  std::vector<int> lengths(size_), starts(size_);
  const int length = static_cast<int>(text.size());
  MPI_Allgather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, ranks_);
  std::exclusive_scan(lengths.begin(), lengths.end(), starts.begin(), 0);
  std::string joined(starts.back() + lengths.back(), ' ');
  MPI_Allgatherv(text.data(), length, MPI_CHAR, joined.data(), lengths.data(), starts.data(), MPI_CHAR, ranks_);
  std::vector<std::string> texts(size_);
  for (int other = 0; other < size_; ++other) texts[other] = joined.substr(starts[other], lengths[other]);
  return texts;
}

/// MPI_Finalize waits for all ranks, and for ever if one of them waits for this one. So they first meet at the exit.
/// Those that come with another call get an Error from it, and will soon exit too.
void Job::leave(int status) const {
  int finalized = 0;
  MPI_Finalized(&finalized);
  if (finalized != 0) return;
  std::cout.flush();
  std::fflush(nullptr);
  int outcome = status != 0 ? status : (failed_ ? EXIT_FAILURE : 0);
  while (true) {
    const std::vector<Call> calls = meet(kExit, outcome);
    const auto busy = std::find_if(calls.begin(), calls.end(), [](const Call& call) { return call.data() != kExit; });
    if (busy == calls.end()) break;
    if (outcome != 0) continue;
    fmt::print(stderr, "World: rank {} exits, but rank {} needs it for {}\n", rank_, busy - calls.begin(),
               busy->data());
    outcome = EXIT_FAILURE;
  }
  MPI_Finalize();
  if (outcome != status) std::_Exit(outcome);
}

}  // namespace norma::distributed
