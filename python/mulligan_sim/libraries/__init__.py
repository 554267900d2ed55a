"""cuDNN, cuFFT, cuSOLVER, cuSPARSE and cuBLAS's solvers. See docs/simulated-libraries.md."""
