// Stands for the headers of cuBLAS, cuSPARSE and cuSOLVER where they are not installed. torch's CUDA headers include
// them for these few names, so a source that calls none of those libraries compiles as it would with them.
#pragma once

#include <cuComplex.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <library_types.h>
#include <stdio.h>

typedef struct cublasContext* cublasHandle_t;
typedef struct cublasLtContext* cublasLtHandle_t;
typedef struct cusparseContext* cusparseHandle_t;
typedef struct cusolverDnContext* cusolverDnHandle_t;
typedef int cublasStatus_t, cusparseStatus_t, cusolverStatus_t;
