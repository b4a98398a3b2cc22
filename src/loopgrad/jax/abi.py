"""The parts of XLA's foreign function interface (FFI) that our handler reads, as ``ctypes`` structures.

They follow ``xla/ffi/api/c_api.h``, which jaxlib ships and which a test compares them with. Within one major
version XLA only appends fields, so a structure here may stop before the end of XLA's.
"""

from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_int, c_int64, c_size_t, c_void_p

MAJOR_VERSION, MINOR_VERSION = 0, 1
"""The version that we tell XLA we were written for. It refuses a handler whose version it cannot serve."""
METADATA_EXTENSION = 1
FAILED_PRECONDITION = 9  # an error code

_HEAD = (("struct_size", c_size_t), ("extension_start", c_void_p))


class Api_Version(Structure):
    _fields_ = (*_HEAD, ("major_version", c_int), ("minor_version", c_int))


class Extension_Base(Structure):
    _fields_ = (("struct_size", c_size_t), ("type", c_int), ("next", c_void_p))


class Metadata(Structure):
    _fields_ = (("struct_size", c_size_t), ("api_version", Api_Version))


class Metadata_Extension(Structure):
    _fields_ = (("extension_base", Extension_Base), ("metadata", c_void_p))


class Buffer(Structure):
    _fields_ = (*_HEAD, ("dtype", c_int), ("data", c_void_p))


class Scalar(Structure):
    _fields_ = (("dtype", c_int), ("value", c_void_p))


class Args(Structure):
    _fields_ = (*_HEAD, ("size", c_int64), ("types", c_void_p), ("args", POINTER(POINTER(Buffer))))


class Rets(Structure):
    _fields_ = (*_HEAD, ("size", c_int64), ("types", c_void_p), ("rets", POINTER(POINTER(Buffer))))


class Attrs(Structure):
    _fields_ = (*_HEAD, ("size", c_int64), ("types", c_void_p), ("names", c_void_p), ("attrs", c_void_p))


class Error_Create_Args(Structure):
    _fields_ = (*_HEAD, ("message", c_char_p), ("errc", c_int))


class Api(Structure):
    _fields_ = (
        *_HEAD,
        ("api_version", Api_Version),
        ("internal_api", c_void_p),
        ("XLA_FFI_Error_Create", CFUNCTYPE(c_void_p, POINTER(Error_Create_Args))),
    )


class CallFrame(Structure):
    _fields_ = (
        *_HEAD,
        ("api", POINTER(Api)),
        ("ctx", c_void_p),
        ("stage", c_int),
        ("args", Args),
        ("rets", Rets),
        ("attrs", Attrs),
    )


def new_error(frame: CallFrame, message: str) -> int:
    """Make an error of XLA's, which copies the message. A handler fails by returning its address."""
    size = Error_Create_Args.errc.offset + Error_Create_Args.errc.size
    return frame.api.contents.XLA_FFI_Error_Create(
        Error_Create_Args(size, None, message.encode(errors="replace"), FAILED_PRECONDITION)
    )
