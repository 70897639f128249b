// A probe for `benchmarks.step`: the time that x86 cores take for the multiplications alone of a pass of
// SmolLM2-1.7B in int8. Nothing is loaded and no sum is widened, so no real product can be faster.
//
//   gcc -O2 -march=native -fopenmp benchmarks/bare_product.c -o bare_product
#include <omp.h>
#include <stdio.h>

#if defined(__AVX512BW__)
#define WIDTH 64
#else
#define WIDTH 32
#endif

#if defined(__AVX512VNNI__)
#define MULTIPLY "vpdpbusd %2, %2, %0"
#elif defined(__AVXVNNI__)
#define MULTIPLY "%{vex%} vpdpbusd %2, %2, %0"
#else
#define MULTIPLY "vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0"
#endif

typedef int Vector __attribute__((vector_size(WIDTH)));
enum { NUM_WEIGHTS = 1711276032, NUM_ROWS = 256, NUM_SUMS = 12, NUM_RUNS = 5 };

int main(void) {
  double best = 1e9;
  for (int run = 0; run < NUM_RUNS; run++) {
    const double start = omp_get_wtime();
#pragma omp parallel for
    for (int row = 0; row < NUM_ROWS; row++) {
      Vector sums[NUM_SUMS] = {}, factor = (Vector){} + row, product;
      for (int left = NUM_WEIGHTS / WIDTH / NUM_SUMS; left; left--)
#pragma GCC unroll NUM_SUMS
        for (int i = 0; i < NUM_SUMS; i++)
          asm volatile(MULTIPLY : "+x"(sums[i]), "=&x"(product) : "x"(factor));
    }
    const double seconds = omp_get_wtime() - start;
    if (seconds < best) best = seconds;
  }
  printf("%d rows %.1f ms\n", NUM_ROWS, best * 1e3);
}
