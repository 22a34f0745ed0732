"""The terminal, TensorBoard, exports, plots and the web view."""
