// Heat spreads through a plate. Each cell asks a network for its conductivity, from within this code's own parallel loop.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "conductivity.hpp"

constexpr int side = 128, steps = 100;
using Grid = std::vector<float>;

void require(conductivity::Status status) {
    if (!status.ok()) std::fprintf(stderr, "%s\n", status.message()), std::exit(1);
}

// Each thread makes a law of its own, so that it can have its own workspace.
template <class MakeLaw> Grid simulate(MakeLaw make_law) {
    Grid now(side * side), next(now);
    std::fill_n(now.begin(), side, 1.0f);  // one edge is held hot
    std::fill_n(next.begin(), side, 1.0f);
#pragma omp parallel
    {
        auto law = make_law();
        for (int step = 0; step < steps; ++step) {
#pragma omp for
            for (int row = 1; row < side - 1; ++row) {
                for (int at = row * side + 1; at < (row + 1) * side - 1; ++at) {
                    const float around = now[at - 1] + now[at + 1] + now[at - side] + now[at + side];
                    next[at] = now[at] + 0.2f * law(now[at], float(at % side) / side) * (around - 4 * now[at]);
                }
            }
#pragma omp single
            now.swap(next);
        }
    }
    return now;
}

int main() {
    conductivity::Weights weights;
    require(weights.load("generated/conductivity.weights"));

    const auto start = std::chrono::steady_clock::now();
    const Grid learned = simulate([&] {
        return [&, workspace = std::vector<char>(conductivity::workspace_bytes())](float heat, float density) mutable {
            float cell[conductivity::input_size] = {heat, density}, result;
            require(conductivity::run(weights, workspace.data(), workspace.size(), cell, &result));
            return result;
        };
    });
    const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;

    const Grid exact = simulate([] {
        return [](float heat, float density) { return 0.2f + 0.6f * density * std::exp(-2 * heat) + 0.2f * heat * heat; };
    });
    float difference = 0;
    for (int at = 0; at < side * side; ++at) difference = std::max(difference, std::abs(learned[at] - exact[at]));
    std::printf("%.0f ns for each cell; largest difference: %.1e\n", time.count() / (steps * (side - 2) * (side - 2)), difference);
}
