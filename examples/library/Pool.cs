// A max pool, forward and backward, through cuDNN's C interface. Its arrays are in host memory.
//
//     python -m poolkit build-library DIR
//     mcs Pool.cs && LD_LIBRARY_PATH=DIR/lib POOLKIT_DEVICE=cpu mono Pool.exe
using System;
using System.Runtime.InteropServices;
using System.Text;

static class Pool
{
    const string Library = "poolkit_cudnn";
    const int NCHW = 0, Float = 0, Max = 0, PropagateNan = 1;

    [DllImport(Library)] static extern void cudnnGetLastErrorString(StringBuilder text, UIntPtr size);
    [DllImport(Library)] static extern int cudnnCreate(out IntPtr handle);
    [DllImport(Library)] static extern int cudnnDestroy(IntPtr handle);
    [DllImport(Library)] static extern int cudnnCreateTensorDescriptor(out IntPtr desc);
    [DllImport(Library)] static extern int cudnnDestroyTensorDescriptor(IntPtr desc);
    [DllImport(Library)] static extern int cudnnCreatePoolingDescriptor(out IntPtr desc);
    [DllImport(Library)] static extern int cudnnDestroyPoolingDescriptor(IntPtr desc);
    [DllImport(Library)] static extern int cudnnSetTensor4dDescriptor(
        IntPtr desc, int format, int type, int n, int c, int h, int w);
    [DllImport(Library)] static extern int cudnnSetPooling2dDescriptor(
        IntPtr desc, int mode, int nan, int kh, int kw, int ph, int pw, int sh, int sw);
    [DllImport(Library)] static extern int cudnnGetPooling2dForwardOutputDim(
        IntPtr desc, IntPtr xDesc, out int n, out int c, out int h, out int w);
    [DllImport(Library)] static extern int cudnnPoolingForward(
        IntPtr handle, IntPtr desc, ref float alpha, IntPtr xDesc, float[] x,
        ref float beta, IntPtr yDesc, [In, Out] float[] y);
    [DllImport(Library)] static extern int cudnnPoolingBackward(
        IntPtr handle, IntPtr desc, ref float alpha, IntPtr yDesc, float[] y, IntPtr dyDesc,
        float[] dy, IntPtr xDesc, float[] x, ref float beta, IntPtr dxDesc, [In, Out] float[] dx);

    static void Check(int status)
    {
        if (status == 0) return;
        var reason = new StringBuilder(256);
        cudnnGetLastErrorString(reason, (UIntPtr)reason.Capacity);
        throw new InvalidOperationException($"status {status}: {reason}");
    }

    static void Main()
    {
        float[] x = { 1, 5, 2, 0, 3, 4, 8, 6 }, dx = new float[8], y = new float[2], dy = { 10, 20 };
        float one = 1, zero = 0;

        Check(cudnnCreate(out IntPtr handle));
        Check(cudnnCreatePoolingDescriptor(out IntPtr pool));
        Check(cudnnCreateTensorDescriptor(out IntPtr xDesc));
        Check(cudnnCreateTensorDescriptor(out IntPtr yDesc));
        Check(cudnnSetPooling2dDescriptor(pool, Max, PropagateNan, 2, 2, 0, 0, 2, 2));
        Check(cudnnSetTensor4dDescriptor(xDesc, NCHW, Float, 1, 1, 2, 4));
        Check(cudnnGetPooling2dForwardOutputDim(pool, xDesc, out int n, out int c, out int h, out int w));
        Check(cudnnSetTensor4dDescriptor(yDesc, NCHW, Float, n, c, h, w));

        Check(cudnnPoolingForward(handle, pool, ref one, xDesc, x, ref zero, yDesc, y));
        Check(cudnnPoolingBackward(
            handle, pool, ref one, yDesc, y, yDesc, dy, xDesc, x, ref zero, xDesc, dx));
        Console.WriteLine("y = " + string.Join(" ", y));
        Console.WriteLine("dx = " + string.Join(" ", dx));

        Check(cudnnDestroyTensorDescriptor(yDesc));
        Check(cudnnDestroyTensorDescriptor(xDesc));
        Check(cudnnDestroyPoolingDescriptor(pool));
        Check(cudnnDestroy(handle));
    }
}
