// Eigen's side of sparse.py. Sparse matrices are CSR, and dense ones are row-major.
#include <Eigen/Dense>
#include <Eigen/Sparse>

using Sparse = Eigen::SparseMatrix<float, Eigen::RowMajor, int>;
using Dense = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Matrix = Eigen::Map<Dense>;
using Vector = Eigen::Map<Eigen::VectorXf>;

extern "C" {

void set_threads(int count) { Eigen::setNbThreads(count); }

Sparse* create(int rows, int columns, int* positions, int* coordinates, float* values) {
  return new Sparse(Eigen::Map<Sparse>(rows, columns, positions[rows], positions, coordinates, values));
}

void destroy(Sparse* a) { delete a; }

void parts(Sparse* a, void** found) {
  found[0] = a->outerIndexPtr(), found[1] = a->innerIndexPtr(), found[2] = a->valuePtr();
}

void spmv(Sparse* a, float* x, float* y) { Vector(y, a->rows()).noalias() = *a * Vector(x, a->cols()); }

void spmm(Sparse* a, int width, float* x, float* y) {
  Matrix(y, a->rows(), width).noalias() = *a * Matrix(x, a->cols(), width);
}

Sparse* spgemm(Sparse* a, Sparse* b) { return new Sparse(*a * *b); }

void sampled(Sparse* s, int width, float* u, float* v, float* values) {
  Matrix left(u, s->rows(), width), right(v, s->cols(), width);
#pragma omp parallel for schedule(dynamic, 64) num_threads(Eigen::nbThreads())
  for (int row = 0; row < s->rows(); row++)
    for (int at = s->outerIndexPtr()[row]; at < s->outerIndexPtr()[row + 1]; at++)
      values[at] = s->valuePtr()[at] * left.row(row).dot(right.row(s->innerIndexPtr()[at]));
}

void layer(Sparse* a, int width, float* x, float* w, float* b, float* hidden, float* y) {
  Matrix(hidden, a->cols(), width).noalias() = Matrix(x, a->cols(), width) * Matrix(w, width, width);
  spmm(a, width, hidden, y);
  Matrix result(y, a->rows(), width);
  result = (result.rowwise() + Vector(b, width).transpose()).cwiseMax(0.0f);
}

float cg(Sparse* a, float* x, float* r, float* p, float* next, float* q, float rr) {
  auto vector = [a](float* data) { return Vector(data, a->rows()); };
  spmv(a, p, q);
  float alpha = rr / vector(p).dot(vector(q));
  vector(x) += alpha * vector(p);
  vector(r) -= alpha * vector(q);
  float reached = vector(r).squaredNorm();
  vector(next) = vector(r) + reached / rr * vector(next);
  return reached;
}
}
