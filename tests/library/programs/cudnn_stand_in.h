/* The stand-in's descriptors. */
struct cudnnTensorStruct {
    int type, dims[4], strides[4];
};
struct cudnnPoolingStruct {
    int mode, padding;
};
struct cudnnActivationStruct {
    int mode;
    double coef, swish_beta;
};
