"""The problems that read users' own files."""

import glassrun

glassrun.register_problem("table")(glassrun.TableProblem)
glassrun.register_problem("image_folder")(glassrun.ImageFolderProblem)
glassrun.register_problem("chats")(glassrun.ChatsProblem)
glassrun.register_problem("arrays")(glassrun.ArraysProblem)
glassrun.register_problem("tfrecords")(glassrun.TFRecordsProblem)
