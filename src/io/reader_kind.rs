//! The image readers of the training frameworks, which interpret some headers differently.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ImageReaderKind {
    /// The model does not specify a reader, so slabwise's rules apply.
    #[default]
    Native,
    /// MONAI's default readers: nibabel, Pillow and NumPy.
    Monai,
    /// MONAI's ITKReader.
    MonaiItk,
    NnunetItk,
    NnunetNibabel,
    /// nnU-Net's NaturalImage2DIO and Tiff3DIO.
    NnunetRaster,
}

impl ImageReaderKind {
    pub fn is_nnunet(self) -> bool {
        matches!(
            self,
            ImageReaderKind::NnunetItk
                | ImageReaderKind::NnunetNibabel
                | ImageReaderKind::NnunetRaster
        )
    }

    /// Whether the reader uses ITK.
    pub fn uses_itk(self) -> bool {
        matches!(self, ImageReaderKind::MonaiItk | ImageReaderKind::NnunetItk)
    }

    /// Whether the reader decodes PNG and BMP with Pillow.
    pub fn uses_pillow(self) -> bool {
        matches!(self, ImageReaderKind::Monai | ImageReaderKind::NnunetRaster)
    }
}
