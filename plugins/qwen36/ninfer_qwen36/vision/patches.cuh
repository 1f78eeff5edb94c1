// A patch's row and column in a picture of `height` by `width` patches. Patches are numbered by 2 x 2 merge window.
// This must match Workspace.places in workspace.py.
struct Place {
  int row, column;

  DEV Place(int patch, int height, int width) {
    const int token = patch % (height * width) / 4;
    row = token / (width / 2) * 2 + patch / 2 % 2;
    column = token % (width / 2) * 2 + patch % 2;
  }
};
