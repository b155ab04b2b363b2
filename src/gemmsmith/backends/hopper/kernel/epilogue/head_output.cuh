// An output whose heads are normalised and rotated. A crew's bundles hold whole heads, with a line for each token.
#pragma once
#include "epilogue/staging.cuh"
#include "finish/head.cuh"

template <int INDEX>
class HeadOutput {
  using Values = Matrix<INDEX>;
  using Part = HeadPart<Values::TYPE>;

  static constexpr int LINES = Values::line(CREW * BUNDLE_M, BUNDLE_N);
  static constexpr int LENGTH = Values::position(CREW * BUNDLE_M, BUNDLE_N);
  static constexpr int PER_LINE = LENGTH / Part::SIZE * Part::TEAM, TURNS = ceil_div(LINES * PER_LINE, CREW_THREADS);
  // Tables come from L2, so the loads of several turns start together.
  static constexpr int IN_FLIGHT = TURNS % 2 == 0 && sizeof(Part) < 100 ? 2 : 1;

 public:
  DEVICE HeadOutput(const ThreadCoords& coords, const Region& bundle)
      : coords_(coords), bundle_(bundle.shifted(-coords.place_in_crew() * BUNDLE_M, 0)) {}

  // Once the crew's bundles are staged.
  DEVICE void send(const Arguments& arguments) const {
    const u32 lane = coords_.thread % Part::TEAM;
#pragma unroll 1
    for (int first = 0; first < TURNS; first += IN_FLIGHT) {
      if (int(line(first, 0)) >= int(Values::line(bundle_.rows, bundle_.columns))) break;
      Part parts[IN_FLIGHT];
#pragma unroll
      for (int turn = 0; turn < IN_FLIGHT; ++turn) parts[turn] = part_of(arguments.heads, first + turn, lane);
#pragma unroll
      for (int turn = 0; turn < IN_FLIGHT; ++turn) {
        Run<Values::TYPE> runs[2] = {};
#pragma unroll
        for (int run = 0; parts[turn].is_present() && run < 2; ++run) {
          const u32 position = head_start() + Part::column(lane, run);
          runs[run].vectors[0] =
              load_shared_words(bundle_address<INDEX>(coords_, line(first + turn, coords_.thread_in_crew()), position));
        }
        char* target = arguments.tensors[INDEX].first.data;
        parts[turn].finish(arguments.heads, arguments.scalars[SCALARS - 1], target, lane, runs);
      }
    }
  }

 private:
  DEVICE static u32 line(int turn, u32 thread) { return (turn * CREW_THREADS + thread) / PER_LINE; }
  DEVICE u32 head_start() const { return coords_.thread_in_crew() % PER_LINE / Part::TEAM * Part::SIZE; }

  DEVICE Part part_of(const HeadArguments& heads, int turn, u32 lane) const {
    const u32 own = line(turn, coords_.thread_in_crew());
    const bool exists = own < LINES && int(own) < int(Values::line(bundle_.rows, bundle_.columns)) &&
                        int(head_start()) < int(Values::position(bundle_.rows, bundle_.columns));
    const u32 head = (Values::position(bundle_.row, bundle_.column) + head_start()) / Part::SIZE;
    return Part(heads, exists, Values::line(bundle_.row, bundle_.column) + own, head, lane);
  }

  const ThreadCoords& coords_;
  Region bundle_;  // The crew's.
};
