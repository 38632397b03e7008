#include "fingerprint.h"

#include "base/wire.h"

namespace sparsesync::python {
namespace {

// How NumPy's C interface, in versions 1 and 2, has an array and its dtype begin.
struct NumpyDType {
  PyObject head;
  PyTypeObject* scalar_type;
  char kind;
  char code;
  char byte_order;
};
struct NumpyArray {
  PyObject head;
  char* data;
  int rank;
  Py_ssize_t* shape;
  Py_ssize_t* strides;
  PyObject* base;
  NumpyDType* dtype;
  int flags;
};

// None unless the module has been imported.
nb::object loaded_type(const char* module, const char* name) {
  const nb::handle found = PyDict_GetItemString(PyImport_GetModuleDict(), module);
  return found.is_valid() ? nb::getattr(found, name, nb::none()) : nb::none();
}

class Fingerprint {
 public:
  explicit Fingerprint(nb::list* owners) : owners_(owners) {}

  // False for a kind that it does not know.
  bool add(nb::handle name, nb::handle value) {
    if (!PyUnicode_CheckExact(name.ptr())) return false;
    note(PyObject_Hash(name.ptr()));
    if (value.type().is(shard_)) {
      note_numbers(value.attr("shape"));
      note_numbers(value.attr("offset"));
      note(nb::hash(value.attr("dtype")));
      return add_array(value.attr("array"));
    }
    return add_array(value);
  }

  Hash128 finish() { return fold(); }

 private:
  bool add_array(nb::handle array) {
    const nb::handle type = array.type();
    if (type.is(ndarray_)) {
      add_numpy(*reinterpret_cast<const NumpyArray*>(array.ptr()));
      if (owners_ != nullptr) owners_->append(array);
    } else if (type.is(tensor_) || type.is(parameter_)) {
      add_torch(array);
    } else {
      return false;
    }
    if (words_.size() > kWordsAtOnce) fold();
    return true;
  }

  void add_numpy(const NumpyArray& array) {
    note(reinterpret_cast<std::intptr_t>(array.data));
    note(reinterpret_cast<std::intptr_t>(array.dtype->scalar_type));
    note(array.dtype->byte_order);
    note(array.flags);
    note(array.rank);
    words_.insert(words_.end(), array.shape, array.shape + array.rank);
    words_.insert(words_.end(), array.strides, array.strides + array.rank);
  }

  // Its identity stands for what cannot change in place, such as being a negated view.
  void add_torch(nb::handle tensor) {
    note(reinterpret_cast<std::intptr_t>(tensor.ptr()));
    note(nb::cast<std::int64_t>(tensor.attr(data_ptr_)()));
    note(reinterpret_cast<std::intptr_t>(nb::getattr(tensor, dtype_).ptr()));
    note_numbers(nb::getattr(tensor, shape_));
    note_numbers(tensor.attr(stride_)());
    if (owners_ != nullptr) owners_->append(tensor.attr(storage_)());
  }

  void note(std::int64_t word) { words_.push_back(word); }
  void note_numbers(const nb::object& numbers) {
    if (numbers.is_none()) return note(-1);
    const nb::tuple items =
        PyTuple_Check(numbers.ptr()) ? nb::borrow<nb::tuple>(numbers) : nb::tuple(numbers);
    note(static_cast<std::int64_t>(items.size()));
    for (const nb::handle number : items) note(nb::hash(number));
  }

  Hash128 fold() {
    const Hash128 hash = hash128({reinterpret_cast<const std::uint8_t*>(words_.data()),
                                  words_.size() * sizeof(std::int64_t)});
    words_.resize(sizeof(hash) / sizeof(std::int64_t));
    std::memcpy(words_.data(), &hash, sizeof(hash));
    return hash;
  }

  static constexpr std::size_t kWordsAtOnce = 2048;

  nb::list* owners_;
  std::vector<std::int64_t> words_;
  nb::object shard_ = loaded_type("sparsesync", "Shard");
  nb::object ndarray_ = loaded_type("numpy", "ndarray");
  nb::object tensor_ = loaded_type("torch", "Tensor");
  nb::object parameter_ = loaded_type("torch.nn", "Parameter");
  nb::object data_ptr_ = nb::steal(PyUnicode_InternFromString("data_ptr"));
  nb::object dtype_ = nb::steal(PyUnicode_InternFromString("dtype"));
  nb::object shape_ = nb::steal(PyUnicode_InternFromString("shape"));
  nb::object stride_ = nb::steal(PyUnicode_InternFromString("stride"));
  nb::object storage_ = nb::steal(PyUnicode_InternFromString("untyped_storage"));
};

}  // namespace

std::optional<Hash128> fingerprint_of(nb::handle named, nb::list* owners) {
  if (named.is_none()) return std::nullopt;
  Fingerprint fingerprint(owners);
  try {
    for (const nb::handle pair : named) {
      const auto both = nb::cast<nb::tuple>(pair);
      if (!fingerprint.add(both[0], both[1])) return std::nullopt;
    }
  } catch (const nb::python_error& error) {
    // Listing the blocks says what is wrong with the array.
    if (!error.matches(PyExc_Exception)) throw;
    return std::nullopt;
  }
  return fingerprint.finish();
}

}  // namespace sparsesync::python
