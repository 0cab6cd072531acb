//! Named tensors in a safetensors or PyTorch file, read on demand.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use pytorch_reader::{DType, PytorchReader};
use safetensors::Dtype;

use super::ParseResult;
use crate::model::Layout;

/// The size of the header length field that starts a safetensors file.
const LENGTH_BYTES: u64 = 8;
/// The largest variant's header is under 100 KB.
const MAX_HEADER_BYTES: u64 = 16 << 20;

/// Bytes that can be read a range at a time.
pub trait ByteSource {
    /// `None` if the source is a stream of unknown length.
    fn get_size(&self) -> io::Result<Option<u64>>;
    fn read_range(&self, range: Range<u64>) -> io::Result<Vec<u8>>;
}

impl ByteSource for &[u8] {
    fn get_size(&self) -> io::Result<Option<u64>> {
        Ok(Some(self.len() as u64))
    }

    fn read_range(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        Ok(self.get(range.start as usize..range.end as usize).ok_or(io::ErrorKind::UnexpectedEof)?.to_vec())
    }
}

impl ByteSource for File {
    fn get_size(&self) -> io::Result<Option<u64>> {
        Ok(Some(self.metadata()?.len()))
    }

    fn read_range(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let (mut file, mut bytes) = (self, vec![0; (range.end - range.start) as usize]);
        file.seek(SeekFrom::Start(range.start))?;
        file.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}

pub struct Tensor<'a> {
    pub shape: Vec<usize>,
    /// `None` for PyTorch's integers.
    dtype: Option<Dtype>,
    /// The byte offset in a safetensors file.
    file_offset: u64,
    read: Box<dyn Fn() -> io::Result<Vec<u8>> + 'a>,
}

pub type Tensors<'a> = BTreeMap<String, Tensor<'a>>;

pub struct Archive<'a> {
    pub metadata: BTreeMap<String, String>,
    pub tensors: Tensors<'a>,
}

impl<'a> Archive<'a> {
    /// Detects the format from the content, since the authors' files have no extension.
    pub fn open(path: &Path) -> ParseResult<Self> {
        if path.is_dir() {
            return Err("this is a directory; specify a weights file, such as a run's best.safetensors".into());
        }
        if path.exists() && !path.is_file() {
            return Err("weights cannot be read from a pipe or a device; save them to a regular file".into());
        }
        let file = File::open(path).map_err(|cause| cause.to_string())?;
        let mut magic = Vec::new();
        (&file).take(32).read_to_end(&mut magic).map_err(|cause| cause.to_string())?;
        match magic[..] {
            [] => Err("the file is empty".into()),
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Self::parse_safetensors(file),
            // A zip archive, or a pickle.
            [b'P', b'K', ..] | [0x80, ..] => Self::open_pytorch(path),
            _ if magic.starts_with(b"version https://git-lfs") => {
                Err("this is a Git LFS pointer, not the weights; fetch them with `git lfs pull`".into())
            }
            _ => Err("this is neither a safetensors file nor a PyTorch checkpoint".into()),
        }
    }

    pub fn parse_safetensors(source: impl ByteSource + 'a) -> ParseResult<Self> {
        let size = source.get_size().map_err(|cause| cause.to_string())?;
        let format_truncation =
            |size: u64, expected: u64| format!("the file is truncated: it has {size} bytes and needs {expected}");
        let read = |range: Range<u64>| match size {
            Some(size) if range.end > size => Err(format_truncation(size, range.end)),
            _ => source.read_range(range).map_err(|cause| cause.to_string()),
        };
        let header_bytes = u64::from_le_bytes(bytemuck::pod_read_unaligned(&read(0..LENGTH_BYTES)?));
        if header_bytes > MAX_HEADER_BYTES {
            return Err(format!("the safetensors header is corrupt: its declared length is {header_bytes} bytes"));
        }
        let data_start = LENGTH_BYTES + header_bytes;
        let header: safetensors::tensor::Metadata = serde_json::from_slice(&read(LENGTH_BYTES..data_start)?)
            .map_err(|cause| format!("the safetensors header is corrupt: {cause}"))?;
        let end = data_start.checked_add(header.data_len() as u64).ok_or("the safetensors header is corrupt")?;
        match size {
            Some(size) if end > size => return Err(format_truncation(size, end)),
            Some(size) if end < size => {
                return Err(format!("the file is corrupt: {} bytes follow its end", size - end));
            }
            _ => {}
        }
        let source = Rc::new(source);
        let tensors = header.tensors().into_iter().map(|(name, info)| {
            let [start, end] = [info.data_offsets.0, info.data_offsets.1].map(|offset| data_start + offset as u64);
            let source = Rc::clone(&source);
            let read = Box::new(move || source.read_range(start..end));
            (name, Tensor { shape: info.shape.clone(), dtype: Some(info.dtype), file_offset: start, read })
        });
        Ok(Self { metadata: header.metadata().clone().into_iter().flatten().collect(), tensors: tensors.collect() })
    }

    fn open_pytorch(path: &Path) -> ParseResult<Self> {
        let reader = PytorchReader::new(path)
            .map_err(|cause| format!("the PyTorch checkpoint is truncated or corrupt ({cause})"))?;
        let tensors = reader.into_tensors().into_iter().map(|(name, tensor)| {
            let dtype = match tensor.dtype() {
                DType::F64 => Some(Dtype::F64),
                DType::F32 => Some(Dtype::F32),
                DType::F16 => Some(Dtype::F16),
                DType::BF16 => Some(Dtype::BF16),
                _ => None,
            };
            (
                name,
                Tensor { shape: tensor.shape().to_vec(), dtype, file_offset: 0, read: Box::new(move || tensor.read()) },
            )
        });
        Ok(Self { metadata: BTreeMap::new(), tensors: tensors.collect() })
    }

    /// Returns an error if a tensor of `layout` is missing or has another shape.
    pub fn check_shapes(&self, layout: &Layout) -> ParseResult<()> {
        for entry in layout.entries() {
            let (name, expected) = (&entry.name, &entry.shape);
            let actual = &self.tensors.get(name).ok_or_else(|| format!("tensor {name} is missing"))?.shape;
            if actual != expected {
                return Err(format!("tensor {name} has shape {actual:?}, and should have {expected:?}"));
            }
        }
        Ok(())
    }

    /// The parameter vector of `layout`. Every shape is checked before any value is read.
    pub fn read_values(&self, layout: &Layout) -> ParseResult<Vec<f32>> {
        self.check_shapes(layout)?;
        let mut values = vec![0.0; layout.end()];
        for entry in layout.entries() {
            self.tensors[&entry.name]
                .read_into(&mut values[entry.param.range()])
                .map_err(|cause| format!("tensor {} cannot be read: {cause}", entry.name))?;
        }
        Ok(values)
    }

    pub fn matches_layout_order(&self, layout: &Layout) -> bool {
        layout.entries().iter().map(|entry| self.tensors.get(&entry.name).map(|tensor| tensor.file_offset)).is_sorted()
    }
}

impl Tensor<'_> {
    fn read_into(&self, values: &mut [f32]) -> io::Result<()> {
        let bytes = (self.read)()?;
        match self.dtype {
            Some(Dtype::F32) => values.copy_from_slice(&cast_or_copy(&bytes)),
            Some(Dtype::F16) => cast_or_copy::<f16>(&bytes).convert_to_f32_slice(values),
            Some(Dtype::BF16) => cast_or_copy::<bf16>(&bytes).convert_to_f32_slice(values),
            Some(Dtype::F64) => {
                values
                    .iter_mut()
                    .zip(cast_or_copy::<f64>(&bytes).iter())
                    .for_each(|(value, &double)| *value = double as f32);
            }
            _ => return Err(io::Error::other("it does not hold 16-, 32- or 64-bit floats")),
        }
        Ok(())
    }
}

fn cast_or_copy<T: bytemuck::Pod>(bytes: &[u8]) -> Cow<'_, [T]> {
    bytemuck::try_cast_slice(bytes).map_or_else(|_| bytemuck::pod_collect_to_vec(bytes).into(), Cow::Borrowed)
}
